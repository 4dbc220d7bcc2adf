"""What the three products share: reading people's files, and printing their text."""

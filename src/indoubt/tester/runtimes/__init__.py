"""What a command really runs, and what can be done for its language."""

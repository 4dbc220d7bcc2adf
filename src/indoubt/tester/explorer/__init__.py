"""Which schedules to run, where to run them, and what they add up to."""

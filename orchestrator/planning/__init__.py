"""What is known before Ray starts: the trials, which are reused, their cost, and whether they fit."""

"""Building the optimizer and the scheduler that a config names."""

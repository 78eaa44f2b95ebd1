"""The plan of a whole run: the time of each stage, and the memory of the run's own process."""

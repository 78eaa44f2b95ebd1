"""A synthetic problem to try the command line on."""

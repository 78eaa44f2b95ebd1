"""The methods that give a Gaussian posterior, with a module for each."""

"""The posterior of a linear Gaussian problem, with a folder for each method."""

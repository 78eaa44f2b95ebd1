"""Observations, with a module for each format. `formats` tells them apart, and all give `Records`."""

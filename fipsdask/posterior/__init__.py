"""Solving a problem, and the Posterior that results."""

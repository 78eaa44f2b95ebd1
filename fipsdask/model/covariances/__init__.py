"""Covariance models: recipes that give a matrix on any labels."""

"""Covariance matrices that are described rather than held, and their square roots."""

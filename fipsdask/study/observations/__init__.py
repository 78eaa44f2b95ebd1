"""Observations, and the footprint that each belongs to."""

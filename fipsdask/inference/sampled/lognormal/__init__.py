"""Lognormal blocks: their density, its mode, and the coordinates in which chains move."""

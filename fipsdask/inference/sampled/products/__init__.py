"""Sampling through products with H and the prior's root, for states too large for an n x n matrix."""

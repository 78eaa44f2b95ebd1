"""The state method, which factors an n x n matrix."""

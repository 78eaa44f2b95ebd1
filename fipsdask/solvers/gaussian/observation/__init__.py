"""The observation method, which factors an m x m matrix."""

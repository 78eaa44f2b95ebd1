"""The iterative method, which factors nothing."""

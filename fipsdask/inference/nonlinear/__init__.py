"""Nonlinear forward models: their derivatives, the search for the mode, and the Laplace or the sampled posterior."""

"""From a problem to its posterior distribution: by one solve, by a mixture of solves, or by sampling."""

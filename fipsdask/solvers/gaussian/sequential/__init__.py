"""The sequential method: a Cholesky factorization that moves through time, and holds only what later rows can see.

`terms` writes the prior in independent `variables`, `reach` finds the times that each row of H sees, `noise` cuts
correlated errors into pieces, and `schedule` puts all of these in order. `assembly` makes whitened rows, `factor`
eliminates the variables, and `sweeps` answers questions from the factor.
"""

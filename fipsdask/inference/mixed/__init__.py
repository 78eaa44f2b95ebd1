"""Unknowns, integrated out through the evidence: the posterior is a mixture of Gaussians."""

"""Posteriors that are no mixture of Gaussians, sampled by Hamiltonian Monte Carlo. Each prior has a folder."""

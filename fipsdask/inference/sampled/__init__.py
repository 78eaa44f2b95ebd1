"""Posteriors that are no mixture of Gaussians: any prior with any likelihood, sampled by Hamiltonian Monte Carlo."""

"""Integrating over Unknowns: the exact evidence at any of their values, and the posterior that mixes those."""

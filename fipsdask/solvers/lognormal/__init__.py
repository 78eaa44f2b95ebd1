"""Lognormal blocks: the likelihood comes from the one pass, and the posterior is sampled without reading H."""

"""The density of the Unknowns and the search for its peaks, which the mixed and the sampled inference share."""

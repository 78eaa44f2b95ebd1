"""What groups of observations are worth: the posterior stds without each, or with each of some new ones."""

"""The members of a Posterior, a module for each kind of question."""

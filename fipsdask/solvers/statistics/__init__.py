"""What a pass over H reduces the observations to."""

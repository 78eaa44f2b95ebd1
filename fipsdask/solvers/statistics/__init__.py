"""What a pass over H reduces the observations to: values that can be added, weighted and saved."""

"""From footprints and observations to a Problem: a survey of the files, rows of H, and their assembly."""

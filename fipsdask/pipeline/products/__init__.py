"""What a run makes of its posterior: tables, datasets and the report."""

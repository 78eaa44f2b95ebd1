"""The weights W behind each table of totals or aggregates."""

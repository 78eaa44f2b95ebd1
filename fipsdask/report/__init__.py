"""Results for people and other programs: figures, a page, and draws for ArviZ."""

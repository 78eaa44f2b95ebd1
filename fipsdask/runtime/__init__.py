"""Where tasks run, where their large results wait, and who hears of their progress."""

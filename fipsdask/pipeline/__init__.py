"""From a run file's settings to its results on disk."""

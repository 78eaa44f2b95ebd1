"""From the files that a run file names to a Problem."""

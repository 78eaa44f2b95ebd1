"""How far a run has come, for the dashboard, Prometheus, the log and `fipsdask status`."""

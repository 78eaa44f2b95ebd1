"""Which method suits a problem and a cluster, and what it will cost."""

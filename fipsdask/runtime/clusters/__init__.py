"""Start or join a cluster, and check its workers."""

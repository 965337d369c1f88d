"""Leader election, and replication of the cluster state: candidate, follower and leader."""

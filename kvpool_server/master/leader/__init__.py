"""Leader election, and the state of one term as the leader."""

"""HTTP: each route parses into one request for the pool, and encodes its stream of deltas."""

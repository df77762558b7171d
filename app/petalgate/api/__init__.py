"""The HTTP APIs: each route parses its request for the pool, and encodes what comes back."""

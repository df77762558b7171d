"""`petalgate bench`: load for any OpenAI-compatible server, and the cost of our own transport."""

"""`petalgate bench serve`: a load sweep against any OpenAI-compatible server."""

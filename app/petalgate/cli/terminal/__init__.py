"""`petalgate status` and `petalgate chat`, and what other commands print with."""

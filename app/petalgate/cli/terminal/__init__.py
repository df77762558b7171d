"""`petalgate status` and `petalgate chat`."""

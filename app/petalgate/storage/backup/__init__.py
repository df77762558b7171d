"""`petalgate backup` and `petalgate restore`: a data folder as one archive."""

"""Petals' own inference protocol: the streams and sessions that stock servers and stock clients speak."""

"""One file for each family's formats. List a new one in `registry.py`."""

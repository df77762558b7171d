"""`up`, `join` and `start`: which processes a machine runs, on which ports, and their supervision."""

"""Writes constraints as llguidance, the workers' grammar engine, takes them."""

"""The modules that stand in for transformers' own: matrix products, norms, experts and rotary tables."""

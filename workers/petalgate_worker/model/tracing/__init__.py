"""transformers' own model without its weights: how it is built, what one run of it shows, and how parts of it run."""

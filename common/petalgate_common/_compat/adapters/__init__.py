"""Stand-ins for classes and functions of a release that are gone. Only `old_names.toml` refers to them."""

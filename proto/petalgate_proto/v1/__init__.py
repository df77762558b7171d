"""Version 1 of the wire protocols. `make stubs` generates everything here but the .proto files."""

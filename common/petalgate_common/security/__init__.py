"""The cluster secret and TLS."""

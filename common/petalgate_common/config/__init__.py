"""Settings, and the kinds of value that they take."""

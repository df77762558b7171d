"""The gateway's SQLite files."""

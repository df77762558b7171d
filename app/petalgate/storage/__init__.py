"""The gateway's keys and responses, in SQLite files or in PostgreSQL."""

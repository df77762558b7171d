"""Health, status, metrics, and the routes through which machines join."""

"""LocalAI's backend protocol, as an adapter over the worker's own service."""

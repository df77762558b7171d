"""The worker process: gRPC, LocalAI, and loading a model."""

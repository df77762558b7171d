"""The `petalgate.v1.Worker` service: it parses requests, calls the engine and encodes its output."""

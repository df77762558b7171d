"""OpenTelemetry traces. The SDK is imported only once the `OTEL_*` variables ask for them."""

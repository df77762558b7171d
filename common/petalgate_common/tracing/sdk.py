"""The one module that imports OpenTelemetry. Its callers give times from `time.monotonic`.

The SDK reads the variables itself: OTEL_SERVICE_NAME, OTEL_RESOURCE_ATTRIBUTES, OTEL_TRACES_SAMPLER,
OTEL_TRACES_SAMPLER_ARG, and those of the exporter, such as OTEL_EXPORTER_OTLP_TRACES_ENDPOINT. OTEL_PROPAGATORS has
no effect, since only W3C's trace context is passed on.
"""

import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from petalgate_common.version import VERSION

# A value of None is left out.
Attributes = Mapping[str, str | int | float | None]

_PROPAGATOR = TraceContextTextMapPropagator()


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span, clock_offset_ns: int) -> None:
        self._tracer = tracer
        self._span = span
        self._clock_offset_ns = clock_offset_ns

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def trace_context(self) -> dict[str, str]:
        """The W3C headers that make this span the parent of another process's."""
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def child(self, name: str, start: float, *, remote_call: bool = False) -> "Span":
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(self._span),
            trace.SpanKind.CLIENT if remote_call else trace.SpanKind.INTERNAL,
            start_time=_wall_ns(start, self._clock_offset_ns),
        )
        return Span(self._tracer, span, self._clock_offset_ns)

    def end(self, at: float, attributes: Attributes | None = None, error: str | None = None) -> None:
        self._span.set_attributes({k: v for k, v in (attributes or {}).items() if v is not None})
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end(_wall_ns(at, self._clock_offset_ns))


class Tracer:
    """Owns the SDK's provider, whose thread exports from a bounded queue, so no request waits for the receiver.

    The provider is not made the global one: FastAPI would then export URLs and the text of exceptions.
    """

    def __init__(self, role: str, protocol: str) -> None:
        resource = Resource({SERVICE_VERSION: VERSION, "petalgate.role": role}).merge(Resource.create())
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: f"petalgate-{role}"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("petalgate", VERSION)

    def open_span(self, name: str, start: float, trace_context: Mapping[str, str]) -> Span | None:
        offset_ns = time.time_ns() - time.monotonic_ns()
        parent = _PROPAGATOR.extract(trace_context, Context())
        span = self._tracer.start_span(
            name, parent, trace.SpanKind.SERVER, start_time=_wall_ns(start, offset_ns)
        )
        return Span(self._tracer, span, offset_ns) if span.is_recording() else None

    def shutdown(self) -> None:
        self._provider.shutdown()


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _wall_ns(monotonic: float, offset_ns: int) -> int:
    return round(monotonic * 1e9) + offset_ns

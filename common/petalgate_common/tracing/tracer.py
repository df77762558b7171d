"""Whether this process traces, and the start and end of its exporter."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from petalgate_common.tracing.sdk import Span, Tracer

_log = logging.getLogger(__name__)

_PROTOCOLS = ("http/protobuf", "grpc")
# A receiver that is down delays the end of a process by this much at most.
_FLUSH_SECONDS = 1

# It holds at most one. Nothing is started at import, since workers are forked after theirs.
_started: "list[Tracer | None]" = []


def start_tracing(role: str) -> None:
    """Once in a process. The variables are often meant for every program, so a bad one is no reason to stop."""
    if _started:
        return
    _started.append(None)
    try:
        if protocol := _protocol():
            from petalgate_common.tracing.sdk import Tracer

            _started[0] = Tracer(role, protocol)
            _log.info("exporting traces with OTLP over %s", protocol)
    except Exception as error:
        _log.warning("traces are off: %s", error)


def open_span(name: str, start: float, trace_context: Mapping[str, str]) -> "Span | None":
    """The span in which this process serves a caller. None if traces are off, or the sampler drops this one."""
    return _started[0].open_span(name, start, trace_context) if _started and _started[0] else None


def stop_tracing() -> None:
    """Sends the spans that still wait."""
    if _started and _started[0]:
        flushing = threading.Thread(target=_started[0].shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _protocol() -> str | None:
    exporters = {name.strip() for name in _variable("OTEL_TRACES_EXPORTER").split(",")} - {""}
    if _variable("OTEL_SDK_DISABLED") == "true" or "none" in exporters:
        return None
    if exporters and "otlp" not in exporters:
        raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {', '.join(sorted(exporters))}")
    if not exporters and not _otlp_variable("ENDPOINT"):
        return None
    if (protocol := _otlp_variable("PROTOCOL") or _PROTOCOLS[0]) not in _PROTOCOLS:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_PROTOCOLS)}, not {protocol}")
    return protocol


def _otlp_variable(suffix: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{suffix}") or _variable(f"OTEL_EXPORTER_OTLP_{suffix}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()

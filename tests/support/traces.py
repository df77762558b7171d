"""An OTLP receiver, over HTTP and gRPC, that keeps the spans for a test to read."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from tests.support.processes import wait_for

# The SDK would send only every five seconds.
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


def traceparent(number, sampled=True):
    return {"traceparent": f"00-{number:032x}-{7:016x}-0{int(sampled)}"}


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@dataclass
class Span:
    name: str
    trace: int
    id: int
    parent: int
    start: int
    end: int
    error: str
    attributes: dict
    resource: dict


class Receiver:
    def __init__(self):
        self.spans = []
        self.bytes = b""
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                assert self.path == "/v1/traces"
                receiver.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0).wait()

    def Export(self, request, context):
        self.bytes += request.SerializeToString()
        self.spans += [
            Span(
                span.name,
                *map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id)),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.message,
                _values(span.attributes),
                _values(process.resource.attributes),
            )
            for process in request.resource_spans
            for scope in process.scope_spans
            for span in scope.spans
        ]
        return pb.ExportTraceServiceResponse()

    def trace(self, number, count):
        """That trace's spans in the order of their starts, once it has so many."""

        def found():
            spans = [span for span in self.spans if span.trace == number]
            return len(spans) >= count and sorted(spans, key=lambda span: (span.start, -span.end))

        return wait_for(found, f"{count} spans of trace {number}", 60)


def tree(spans, parent=7):
    """The names, with each span's children after it as a list. The top is `traceparent`'s span."""
    names = []
    for span in spans:
        if span.parent == parent:
            names += [span.name, *filter(None, [tree(spans, span.id)])]
    return names

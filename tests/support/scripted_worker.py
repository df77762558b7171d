"""A worker that says what a test tells it to, for faults and timing that a real one cannot give on demand."""

import contextlib
import queue
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from petalgate_common.rpc.channel_options import SERVER_OPTIONS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1 import worker_pb2_grpc


class Call:
    def __init__(self, order, reports):
        self.request = order.request
        self.ended = threading.Event()
        self._report = lambda **fields: reports.put(pb.Report(call=order.call, **fields))
        self._report(response=pb.GenerateResponse())

    def say(self, text, finish=None, tokens=(7,), choice=0, **fields):
        reason = {None: None, "stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}[finish]
        delta = pb.Delta(choice=choice, token_ids=tokens, text=text, finish_reason=reason, **fields)
        self._report(response=pb.GenerateResponse(deltas=[delta]))

    def finish(self, text=""):
        self.say(text, "stop")
        self.end()

    def end(self, code=grpc.StatusCode.OK, details="", **fields):
        self._report(code=code.value[0], details=details, **fields)
        self.ended.set()


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, address="127.0.0.1:0", **state):
        defaults = {
            "model": "org/name",
            "fingerprint": "f",
            "phase": pb.PHASE_READY,
            "window": 4096,
            "max_active": 8,
        }
        self.state = pb.WorkerState(id=secrets.token_hex(4), **{**defaults, **state})
        self.calls = queue.Queue()
        self.tokenized = []
        self._server = grpc.server(ThreadPoolExecutor(64), options=SERVER_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        self.address = f"{address.rpartition(':')[0]}:{self._server.add_insecure_port(address)}"
        self._server.start()

    def next_call(self):
        return self.calls.get(timeout=30)

    def die(self):
        self._server.stop(0).wait()

    def Exchange(self, messages, context):
        reports, calls = queue.Queue(), {}

        def listen():
            with contextlib.suppress(grpc.RpcError):
                for order in (order for message in messages for order in message.orders):
                    if order.HasField("request"):
                        calls[order.call] = Call(order, reports)
                        self.calls.put(calls[order.call])
                    else:
                        calls[order.call].ended.set()
            for call in calls.values():
                call.ended.set()
            reports.put(None)

        threading.Thread(target=listen, daemon=True).start()
        for report in iter(reports.get, None):
            yield pb.Reports(reports=[report])

    def Tokenize(self, request, context):
        """A token per character, of the first thousand."""
        self.tokenized += request.inputs
        texts = [item.text or item.chat.messages_json for item in request.inputs]
        return pb.TokenizeResponse(results=[pb.TokenIds(token_ids=map(ord, text[:1000])) for text in texts])

    def WatchState(self, request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield self.state
        while not ended.wait(0.05):
            yield self.state

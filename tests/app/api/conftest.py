import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from petalgate_proto.v1 import worker_pb2 as pb


class Scripted:
    """A gateway before a scripted worker of today's, whose model writes Hermes calls."""

    def __init__(self, gateway, worker):
        self.gateway, self.worker = gateway, worker

    def ask(self, path, body, *pieces, finish="stop", **last):
        """The HTTP response to a request whose reply the worker writes in these pieces."""
        return self.during(lambda: self.gateway.http.post(path, json=body), *pieces, finish=finish, **last)

    def during(self, request, *pieces, finish="stop", **last):
        with ThreadPoolExecutor() as threads:
            result = threads.submit(request)
            self.call = self.worker.next_call()
            for index, piece in enumerate(pieces):
                self.call.say(piece, cached_tokens=0 if index else 3)
            self.call.say("", finish, **last)
            self.call.end()
            return result.result()

    @property
    def messages(self):
        return json.loads(self.worker.tokenized[-1].chat.messages_json)

    @property
    def variables(self):
        return json.loads(self.worker.tokenized[-1].chat.variables_json or "{}")


@pytest.fixture(scope="module")
def api(module_launch, module_scripted):
    worker = module_scripted(chat_format=pb.ChatFormat(tools="hermes", reasoning="think"))
    gateway = module_launch.gateway(worker=worker.address, ping_interval=0.2, api_key="k" * 24)
    gateway.wait_whole(workers=1)
    return Scripted(gateway, worker)

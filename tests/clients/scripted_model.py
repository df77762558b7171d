"""A real worker that is made to say a script, so that an agent can finish a task with a tiny model."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import transformers

from petalgate_common.rpc.channel_options import SERVER_OPTIONS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1 import worker_pb2_grpc
from petalgate_worker.engine.structured.grammar import GrammarCompiler, GrammarMatcher
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.chat_templates import FAMILIES
from tests.support.models import SMOL


def make_model(folder):
    """Random weights, SmolLM2's vocabulary, a long context and a template in the manner of Qwen3.5's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template, markers = FAMILIES["qwen-xml"]
    tokenizer.add_tokens(list(markers))
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**shape, vocab_size=len(tokenizer), max_position_embeddings=32768)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class ScriptedModel(worker_pb2_grpc.WorkerServicer):
    """Stands between a gateway and a worker, and swaps each request's grammar for one that allows only the next reply.

    The gateway's own grammar must allow that reply too. All else, the prefix cache included, is the worker's.
    """

    def __init__(self, stub, folder):
        self.replies = queue.Queue()
        # For each request: its prompt as text, its length, and how much of it was cached.
        self.requests = []
        self._stub = stub
        source = SafetensorsSource(str(folder))
        self._tokenizer = Tokenizer(source, source.config["vocab_size"])
        self._grammars = GrammarCompiler(self._tokenizer)
        self.server = grpc.server(ThreadPoolExecutor(8), options=SERVER_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Tokenize(self, request, context):
        return self._stub.Tokenize(request)

    def WatchState(self, request, context):
        return self._stub.WatchState(request)

    def Exchange(self, messages, context):
        for reports in self._stub.Exchange(map(self._scripted, messages)):
            for delta in (delta for report in reports.reports for delta in report.response.deltas):
                self.requests[-1]["cached"] += delta.cached_tokens
            yield reports

    def _scripted(self, orders):
        for request in (order.request for order in orders.orders if order.HasField("request")):
            prompt = list(request.prompts[0].token_ids)
            reply = self._tokenizer.encode(self.replies.get_nowait(), bare=True)
            allowed = not request.HasField("constraint") or self._allows(request.constraint, prompt, reply)
            text = self._tokenizer.decode(prompt)
            self.requests.append({"prompt": text, "tokens": len(prompt), "cached": 0, "allowed": allowed})
            request.constraint.CopyFrom(
                pb.Constraint(grammar="start: " + " ".join(f"<[{t}]>" for t in reply))
            )
        return orders

    def _allows(self, constraint, prompt, reply):
        constraint.ClearField("fallback_grammar")
        matcher = GrammarMatcher(
            asyncio.run(self._grammars.compile(constraint)), self._tokenizer, prompt, own_markers=True
        )
        for index, token in enumerate(reply):
            if (mask := matcher.allowed(prompt + reply[:index])) and not mask[token]:
                return False
            matcher.trigger.push(self._tokenizer.view(True).text_bytes[token])
        return True

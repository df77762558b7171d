"""Encodes a generation as a message, or as the events that build one."""

import contextlib
import hashlib
import json

import orjson

from petalgate.api.reasoning import pack_reasoning
from petalgate.chat.conversation import Conversation
from petalgate.chat.parsing.reasoning_tokens import ReasoningTokens
from petalgate.chat.parsing.text_stream import OutputPart
from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.server.http.errors import MESSAGES_PATH, error_body

# For each kind of output: its empty block, the type of its deltas, and their field.
_BLOCKS: dict[str, tuple[Json, str, str]] = {
    "content": ({"type": "text", "text": "", "citations": None}, "text_delta", "text"),
    "reasoning": ({"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking"),
    "arguments": (
        {"type": "tool_use", "input": {}, "caller": {"type": "direct"}},
        "input_json_delta",
        "partial_json",
    ),
}


class MessageEncoder:
    """One reply's, on the event loop. Only the last content block is ever open."""

    def __init__(self, generation: Generation, conversation: Conversation, *, omit_thinking: bool) -> None:
        self._generation = generation
        self._conversation = conversation
        self._omit_thinking = omit_thinking
        self._parser = conversation.parser(generation)
        self._thinking_tokens = ReasoningTokens(conversation.reasoning, conversation.model.markers)
        self._blocks: list[Json] = []
        self._calls = 0
        # The kind of the open block, and its text so far.
        self._kind = ""
        self._pieces: list[str] = []
        self._stop: Json = {
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
            "container": None,
        }

    def whole(self, choices: list[Delta]) -> Json:
        self._advance(choices[0])
        return self._message()

    def opening(self) -> bytes:
        return _framed({"type": "message_start", "message": self._message()})

    def events(self, deltas: list[Delta]) -> bytes:
        return _framed(*self._advance(deltas[0]))

    def keep_alive(self) -> bytes:
        return _framed({"type": "ping"})

    def closing(self) -> bytes:
        return _framed(
            {"type": "message_delta", "delta": self._stop, "usage": self._usage()}, {"type": "message_stop"}
        )

    def failure(self, error: GatewayError) -> bytes:
        return _framed(error_body(error, MESSAGES_PATH))

    def _advance(self, delta: Delta) -> list[Json]:
        parts = self._parser.feed(delta.text, last=delta.finish is not None)
        self._thinking_tokens.add(delta, parts)
        events = [event for part in parts for event in self._add(part)]
        if delta.finish:
            self._stop |= {
                "stop_reason": self._stop_reason(delta),
                "stop_sequence": delta.stop_string or None,
            }
            events += self._close_block()
        return events

    def _add(self, part: OutputPart) -> list[Json]:
        events = self._close_block() + self._open_block(part) if part.kind != self._kind else []
        if part.kind == "call":
            return events
        self._pieces.append(part.text)
        _, delta_type, field = _BLOCKS[part.kind]
        hidden = part.kind == "reasoning" and self._omit_thinking
        return (
            events
            if hidden
            else [*events, self._event("delta", delta={"type": delta_type, field: part.text})]
        )

    def _open_block(self, part: OutputPart) -> list[Json]:
        self._kind = "arguments" if part.kind == "call" else part.kind
        block = dict(_BLOCKS[self._kind][0])
        if part.kind == "call":
            written = self._parser.written_ids[self._calls]
            block |= {
                "id": self._conversation.call_id(self._generation.request.id, 0, self._calls, written),
                "name": part.text,
            }
            self._calls += 1
        self._blocks.append(block)
        return [self._event("start", content_block=dict(block))]

    def _close_block(self) -> list[Json]:
        kind, text, events = self._kind, "".join(self._pieces), []
        self._kind, self._pieces = "", []
        if kind == "content":
            self._blocks[-1]["text"] = text
        elif kind == "arguments":
            self._blocks[-1]["input"] = _tool_input(text)
        elif kind == "reasoning":
            signature = (
                pack_reasoning(text) if self._omit_thinking else hashlib.sha256(text.encode()).hexdigest()
            )
            self._blocks[-1] |= {"thinking": "" if self._omit_thinking else text, "signature": signature}
            events = [self._event("delta", delta={"type": "signature_delta", "signature": signature})]
        return [*events, self._event("stop")] if kind else []

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _stop_reason(self, delta: Delta) -> str:
        if delta.finish == "length":
            at_limit = self._generation.completion_tokens == self._generation.request.max_tokens
            return "max_tokens" if at_limit else "model_context_window_exceeded"
        return "stop_sequence" if delta.stop_string else "tool_use" if self._calls else "end_turn"

    def _message(self) -> Json:
        head = {
            "id": self._generation.request.id,
            "type": "message",
            "role": "assistant",
            "diagnostics": None,
        }
        return {
            **head,
            "model": self._generation.model,
            "content": self._blocks,
            **self._stop,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        generation = self._generation
        # Caching a prompt costs nothing here, so no token counts as written to the cache.
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._thinking_tokens.count},
            "server_tool_use": None,
            "service_tier": "standard",
            "speed": "standard",
            "inference_geo": None,
        }


def _tool_input(arguments: str) -> orjson.Fragment | Json:
    """A block's input must be an object. Arguments that were cut go in as text, so that they fit no tool."""
    with contextlib.suppress(ValueError, RecursionError):
        # `int` refuses NaN and Infinity, which are no JSON.
        if isinstance(json.loads(arguments, parse_constant=int), dict):
            return orjson.Fragment(arguments)
    return {"arguments": arguments} if arguments else {}


def _framed(*events: Json) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), dumps(event)) for event in events)

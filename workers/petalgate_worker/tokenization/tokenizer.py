"""From text and chats to token ids, and back."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from transformers.utils.chat_template_utils import _compile_jinja_template

from petalgate_proto.process import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.alternation import alternate
from petalgate_worker.engine.errors import InvalidRequestError, TooLongError
from petalgate_worker.engine.vocabulary import token_bytes
from petalgate_worker.model.loading.source import WeightSource

_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
_CALL_FORMATS = {
    pb.CALL_FORMAT_HERMES: r'<tool_call>\s*\{"name": ?"probe_call"',
    pb.CALL_FORMAT_MISTRAL: r'\[TOOL_CALLS\] ?\[\{"name": ?"probe_call"',
    pb.CALL_FORMAT_MISTRAL_ARGS: r"\[TOOL_CALLS\]probe_call(\[CALL_ID\]\w+)?\[ARGS\]",
    pb.CALL_FORMAT_LLAMA3: r'\{"name": ?"probe_call", ?"parameters"',
}


class Tokenizer:
    def __init__(self, checkpoint: WeightSource, vocab_size: int, chat_template: str | None = None) -> None:
        checkpoint.fetch_tokenizer()
        try:
            self._templates = checkpoint.load_tokenizer()
            self._backend = self._templates.backend_tokenizer
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from error
        if chat_template is not None:
            self._templates.chat_template = chat_template
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.markers = {token.content: index for index, token in added.items() if token.content in _MARKERS}
        special = {index: token for index, token in added.items() if token.special}
        self._controls = special | {index: added[index] for index in self.markers.values()}
        self._spelt_control = _any_of(self._controls.values())
        self._spelt_special = _any_of(special.values())
        self._nonce = secrets.token_hex(12)

        self.bytes = token_bytes(self._backend, vocab_size)
        # Control tokens add nothing to a reply's text, but for those that the gateway parses.
        silent = special.keys() - self.markers.values()
        self.text_bytes = [b"" if index in silent else piece for index, piece in enumerate(self.bytes)]
        self.silent_ids = {special[index].content: index for index in silent}
        self._longest_token = max(map(len, self.bytes))
        ends = checkpoint.generation_config().get("eos_token_id", checkpoint.config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._templates.eos_token_id]
        self.end_ids = frozenset(index for index in ends if index is not None and index < vocab_size)

    def encode(self, text: str, max_tokens: int | None = None, *, bare: bool = False) -> list[int]:
        ids = self._encode(self._backend, text, max_tokens, add_special_tokens=not bare)
        doubled_bos = (
            ids[:2] == [self._templates.bos_token_id] * 2 and self._backend.encode("").ids[:1] == ids[:1]
        )
        return ids[1:] if doubled_bos and not bare else ids

    def encode_chat(
        self, messages: list[Any], max_tokens: int | None = None, variables: dict[str, Any] | None = None
    ) -> list[int]:
        """Only the template makes control tokens; a message that spells one stays text."""
        if not self._templates.chat_template:
            raise InvalidRequestError(
                "this model has no chat template; use /v1/completions, or start it with --chat-template FILE"
            )
        hidden: list[str] = []
        # Templates look for </think> in what the assistant wrote.
        spellings = (
            self._spelt_special if m.get("role") == "assistant" else self._spelt_control for m in messages
        )
        messages = [
            self._hide(message, spelt, hidden) for message, spelt in zip(messages, spellings, strict=True)
        ]
        variables = dict(self._hide(variables or {}, self._spelt_control, hidden))
        try:
            text = self._render(messages, variables)
        except Exception as error:
            try:
                text = self._render(alternate(messages), variables)
            except Exception:
                raise InvalidRequestError(
                    f"the model's chat template refuses these messages: {error}"
                ) from error
        start = getattr(self._templates, "chat_start", "")
        text = start + text.removeprefix(start)
        if not hidden:
            return self._encode(self._backend, text, max_tokens, add_special_tokens=False)
        # Swap roles: the template's controls get aliases, and the messages get their own text back.
        text = self._spelt_control.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(f"{self._nonce}([0-9]+)_", lambda match: hidden[int(match[1])], text)
        backend, originals = self._aliased
        return [
            originals.get(i, i) for i in self._encode(backend, text, max_tokens, add_special_tokens=False)
        ]

    def decode(self, token_ids: Iterable[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def opens_reasoning(self, token_ids: Sequence[int]) -> bool:
        return b"".join(self.bytes[token] for token in token_ids[-16:]).rstrip().endswith(b"<think>")

    def to_json(self) -> str:
        return str(self._backend.to_str())

    @cached_property
    def call_format(self) -> pb.CallFormat.ValueType:
        """Found by trial, since a template that knows no tools drops them without a word."""
        function = {
            "name": "probe_tool",
            "description": "d",
            "parameters": {"type": "object", "properties": {}},
        }
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe_call", "arguments": {"k": "v"}},
        }
        messages = [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "r"},
        ]
        try:
            text = self._render(messages, {"tools": [{"type": "function", "function": function}]})
        except Exception:
            return pb.CALL_FORMAT_UNSPECIFIED
        found = (
            kind
            for kind, pattern in _CALL_FORMATS.items()
            if "probe_tool" in text and re.search(pattern, text)
        )
        return next(found, pb.CALL_FORMAT_UNSPECIFIED)

    def _render(self, messages: list[Any], variables: dict[str, Any]) -> str:
        # Not `apply_chat_template`, whose own arguments, `chat_template` among them, a client could then set.
        template = self._templates.get_chat_template(tools=variables.get("tools"))
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        return str(
            _compile_jinja_template(template).render(
                {**given, **self._templates.special_tokens_map, "messages": messages}
            )
        )

    def _encode(
        self, backend: Any, text: str, max_tokens: int | None, *, add_special_tokens: bool
    ) -> list[int]:
        if max_tokens is not None and (least := len(text) // self._longest_token) > max_tokens:
            raise TooLongError(f"prompt is too long: at least {least} tokens, and the window is {max_tokens}")
        # The batch call is the one that lets other threads run.
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _hide(self, value: Any, spelt: re.Pattern[str], hidden: list[str]) -> Any:
        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{self._nonce}{len(hidden) - 1}_"

        if isinstance(value, str):
            return spelt.sub(hide, value)
        if isinstance(value, list):
            return [self._hide(item, spelt, hidden) for item in value]
        if isinstance(value, dict):
            return {self._hide(k, spelt, hidden): self._hide(v, spelt, hidden) for k, v in value.items()}
        return value

    def _alias(self, spelling: str) -> str:
        return f"\ue000{self._nonce}{spelling.encode().hex()}\ue001"

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens only by their aliases, and each alias's true id."""
        description = json.loads(self.to_json())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._controls
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in self._controls.values()
            ]
        )
        return backend, {backend.token_to_id(self._alias(t.content)): i for i, t in self._controls.items()}


def _any_of(tokens: Iterable[Any]) -> re.Pattern[str]:
    spellings = sorted((token.content for token in tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

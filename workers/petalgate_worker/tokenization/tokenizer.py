"""The model's tokenizer and chat template."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from petalgate_common.chat_formats.registry import BY_CALL_FORMAT
from petalgate_common.chat_formats.spec import THINK, Chat
from petalgate_common.errors import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.errors import InvalidRequestError, TooLongError
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.tokenization import fill_in
from petalgate_worker.tokenization.chat_template import ChatTemplate
from petalgate_worker.tokenization.reply_view import ReplyView
from petalgate_worker.tokenization.vocabulary import token_bytes

# A gateway that knows no `chat_format` looks for these in any model's reply.
_COMMON_TEXTS = (*THINK.texts, *(text for each in BY_CALL_FORMAT.values() for text in each.texts))
_MARKER = re.compile(r"[^\w\s].{3,}")
_PLAIN_CHAT = [{"role": role, "content": "q"} for role in ("system", "user", "assistant", "user")]
# A tag, but not one of reasoning, which a template may look for in what the assistant wrote.
_TURN_DELIMITER = re.compile(r"(?!.*think)(<.+>|\[.+\])", re.IGNORECASE)


class Tokenizer:
    """Encodes on the gRPC service's threads, and gives only ids that the model has.

    Control tokens are the special tokens, the markers, the template's turn delimiters, and the added tokens that
    the model lacks. In a chat message they are plain text.
    """

    def __init__(
        self,
        checkpoint: WeightSource,
        vocab_size: int,
        chat_template: str | None = None,
        tool_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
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
        # A tokenizer can have tokens that the model has no row for, as Gemma 3 1B's image token.
        beyond = {index: token for index, token in added.items() if index >= vocab_size}
        added = {index: token for index, token in added.items() if index < vocab_size}
        by_text = {token.content: index for index, token in added.items()}
        self._template = ChatTemplate(self._templates, by_text, tool_format, reasoning_format)
        self.reasoning, calls = self._template.reasoning, self._template.tool_format
        texts = "\n".join([*_COMMON_TEXTS, *self.reasoning.texts, *(calls.texts if calls else ())])
        # The added tokens that stay in the text of a reply, because the gateway parses them.
        self.markers = {text: i for text, i in by_text.items() if text in texts and _MARKER.fullmatch(text)}
        self._fill_in = fill_in.fill_in_tokens(by_text)
        self.fill_in_stop_ids = [by_text[t] for t in (*self._fill_in, *fill_in.END_TOKENS) if t in by_text]
        special = {index: token for index, token in added.items() if token.special}
        reserved = special | beyond | self._turn_delimiters(added)
        self._controls = reserved | {
            i: added[i] for i in [*self.markers.values(), *map(by_text.__getitem__, self._fill_in)]
        }
        self._control_pattern = _any_of(self._controls.values())
        self._reserved_pattern = _any_of(reserved.values())
        self._nonce = secrets.token_hex(12)

        self.token_bytes = token_bytes(self._backend, vocab_size)
        # The number of ids that the model or the tokenizer knows.
        self.id_count = max(vocab_size, self._backend.get_vocab_size(False), max(beyond, default=0) + 1)
        special_ids = {token.content: index for index, token in special.items()}
        common = {text: index for text, index in self.markers.items() if text in "\n".join(_COMMON_TEXTS)}
        self._common_view = self._own_view = ReplyView(self.token_bytes, special_ids, common, THINK)
        if (common, THINK) != (self.markers, self.reasoning):
            self._own_view = ReplyView(self.token_bytes, special_ids, self.markers, self.reasoning)
        self.text_bytes, self.silent_ids = self._common_view.text_bytes, self._common_view.silent_ids
        self._longest_token = max(map(len, self.token_bytes))
        eos = [*_configured_eos_ids(checkpoint), self._templates.eos_token_id]
        eos += map(by_text.get, calls.stop_tokens if calls else ())
        self.eos_ids = frozenset(index for index in eos if index is not None and 0 <= index < vocab_size)
        # Equal for tokenizers that make the same ids of a chat, and the same text of ids.
        traits = self.token_bytes, sorted(self.eos_ids), self._templates.chat_template, str(self.chat_format)
        self.fingerprint = hashlib.sha256(repr(traits).encode()).hexdigest()

    def encode(self, text: str, max_tokens: int | None = None, *, bare: bool = False) -> list[int]:
        ids = self._within_model(self._encode(self._backend, text, max_tokens, add_special=not bare))
        two_bos = not bare and ids[:2] == [self._templates.bos_token_id] * 2
        # The text began with a BOS token, and the tokenizer added its own.
        return ids[1:] if two_bos and self._backend.encode("").ids[:1] == ids[:1] else ids

    def encode_chat(
        self,
        messages: list[Any],
        max_tokens: int | None = None,
        variables: dict[str, Any] | None = None,
        *,
        tools_as_text: bool = False,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Only the template makes control tokens; one that is written out in a message stays text."""
        if not self._templates.chat_template:
            raise InvalidRequestError(
                "this model has no chat template; use /v1/completions, or start it with --chat-template FILE"
            )
        escaped: list[str] = []
        control = self._control_pattern
        variables = self._escape(variables or {}, control, escaped)
        chat = Chat([self._escape_message(m, escaped) for m in messages], variables.pop("tools", None) or [])
        text = self._template.render(chat, variables, as_text=tools_as_text, continued=continue_final_message)
        start = getattr(self._templates, "chat_start", "")
        return self._encode_escaped(start + text.removeprefix(start), escaped, max_tokens)

    def encode_fill_in(self, prefix: str, suffix: str, max_tokens: int | None = None) -> list[int]:
        """A control token that the prefix or the suffix spells stays text."""
        if not self._fill_in:
            raise InvalidRequestError(
                "suffix needs a model with fill-in-the-middle tokens, and this one has none"
            )
        escaped: list[str] = []
        text = fill_in.fill_in_prompt(
            self._fill_in, *self._escape([prefix, suffix], self._control_pattern, escaped)
        )
        return self._encode_escaped(text, escaped, max_tokens, add_special=True)

    def decode(self, token_ids: Iterable[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def view(self, own_markers: bool) -> ReplyView:
        """See `GenerateRequest.own_markers`."""
        return self._own_view if own_markers else self._common_view

    def opens_reasoning(self, token_ids: Sequence[int], own_markers: bool = False) -> bool:
        return self.view(own_markers).opens_reasoning(token_ids)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    @cached_property
    def chat_format(self) -> pb.ChatFormat:
        calls, reasoning = self._template.tool_format, self.reasoning
        return pb.ChatFormat(
            tools=calls.name if calls else "",
            reasoning=reasoning.name,
            reasoning_start=reasoning.start,
            reasoning_end=reasoning.end,
        )

    @cached_property
    def call_format(self) -> pb.CallFormat.ValueType:
        """For a gateway that knows no `chat_format`."""
        if (calls := self._template.tool_format) and self._template.shows_tools:
            for name, known in BY_CALL_FORMAT.items():
                if known.trigger == calls.trigger and known.call_start in (
                    calls.call_start,
                    *calls.other_starts,
                ):
                    return pb.CallFormat.Value(name)
        return pb.CALL_FORMAT_UNSPECIFIED

    def _turn_delimiters(self, added: dict[int, AddedToken]) -> dict[int, AddedToken]:
        """The added tokens that the template puts around turns. DeepSeek does not mark its own as special."""
        try:
            # The generation prompt can open reasoning under another name, as Gemma 4's does.
            text = self._template.render(Chat(_PLAIN_CHAT), {"add_generation_prompt": False})
        except InvalidRequestError:
            return {}
        return {i: t for i, t in added.items() if t.content in text and _TURN_DELIMITER.fullmatch(t.content)}

    def _encode_escaped(
        self, text: str, escaped: list[str], limit: int | None, *, add_special: bool = False
    ) -> list[int]:
        if not escaped:
            return self._within_model(self._encode(self._backend, text, limit, add_special=add_special))
        # The real control tokens become aliases, and the escaped ones become their text again.
        text = self._control_pattern.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(f"{self._nonce}([0-9]+)_", lambda match: escaped[int(match[1])], text)
        backend, originals = self._aliased
        token_ids = self._encode(backend, text, limit, add_special=add_special)
        return self._within_model([originals.get(i, i) for i in token_ids])

    def _encode(self, backend: Any, text: str, limit: int | None, *, add_special: bool = False) -> list[int]:
        if limit is not None and (least := len(text) // self._longest_token) > limit:
            raise TooLongError(
                f"prompt is too long: at least {least} tokens, and the context length is {limit}"
            )
        # Only the batch call releases the GIL.
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def _within_model(self, token_ids: list[int]) -> list[int]:
        if (highest := max(token_ids, default=0)) >= (size := len(self.token_bytes)):
            token = self._backend.id_to_token(highest)
            raise InvalidRequestError(
                f"token id {highest}, {token!r}, is out of range; the model has {size} tokens"
            )
        return token_ids

    def _escape_message(self, message: dict[str, Any], escaped: list[str]) -> dict[str, Any]:
        # Templates look for the end of reasoning in the assistant's text, so its markers are not escaped.
        own = ("content", "reasoning_content") if message.get("role") == "assistant" else ()
        control, reserved = self._control_pattern, self._reserved_pattern
        return {
            self._escape(key, control, escaped): self._escape(
                value, reserved if key in own else control, escaped
            )
            for key, value in message.items()
        }

    def _escape(self, value: Any, pattern: re.Pattern[str], escaped: list[str]) -> Any:
        def placeholder(match: re.Match[str]) -> str:
            escaped.append(match[0])
            return f"{self._nonce}{len(escaped) - 1}_"

        if isinstance(value, str):
            return pattern.sub(placeholder, value)
        if isinstance(value, list):
            return [self._escape(item, pattern, escaped) for item in value]
        if isinstance(value, dict):
            return {
                self._escape(k, pattern, escaped): self._escape(v, pattern, escaped) for k, v in value.items()
            }
        return value

    def _alias(self, token: str) -> str:
        return f"\ue000{self._nonce}{token.encode().hex()}\ue001"

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens only by their aliases, and each alias's true id."""
        description = json.loads(self.to_json())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._controls
        backend = Backend.from_str(json.dumps(description))
        backend.encode_special_tokens = True
        aliases = {
            index: AddedToken(self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for index, t in self._controls.items()
        }
        backend.add_tokens(list(aliases.values()))
        return backend, {backend.token_to_id(alias.content): index for index, alias in aliases.items()}


def _configured_eos_ids(checkpoint: WeightSource) -> list[int]:
    """From the first config that has any. Qwen3.5 names its end token only in `text_config`."""
    for config in (checkpoint.generation_config(), checkpoint.config, checkpoint.config.get("text_config")):
        if (eos := (config or {}).get("eos_token_id")) is not None:
            return eos if isinstance(eos, list) else [eos]
    return []


def _any_of(tokens: Iterable[Any]) -> re.Pattern[str]:
    texts = sorted((token.content for token in tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")

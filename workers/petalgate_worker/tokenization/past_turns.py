"""Puts a past turn's reasoning and text where the model wrote them, if the template drops or moves them."""

import os
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller

from petalgate_common.chat_formats.rewrites import text_of, with_function
from petalgate_common.chat_formats.spec import Chat, Json, ReasoningFormat, ToolFormat
from petalgate_worker.tokenization.detection import PROBE_REASONING, PROBE_TEXT, MessageStyle, probe
from petalgate_worker.tokenization.lost_text import KEEPS_REASONING
from petalgate_worker.tokenization.rendering import Render

_NONCE = secrets.token_hex(12)
_PROBED = re.compile(f"{PROBE_TEXT}|{PROBE_REASONING}")
# How far before a call's name its marker, and before that an empty pair of reasoning markers, can be.
_LOOK_BACK_CHARACTERS = 200


class PastTurns:
    """Rewrites for one model. The white space around each text is learnt from its template."""

    def __init__(
        self, render: Render, style: MessageStyle, tool_format: ToolFormat, reasoning: ReasoningFormat
    ) -> None:
        self._reasoning = reasoning
        self._call_marker = tool_format.trigger or tool_format.call_start.partition(":")[0]
        start, end, call = map(re.escape, (reasoning.start, reasoning.end, self._call_marker))

        def learn(pattern: str, text: str, reasoning: str) -> str:
            found = re.search(f"({pattern}){call}", probe(render, style, text, reasoning))
            return found[1] if found else ""

        thought = rf"{start}\s*{re.escape(reasoning.label)}{PROBE_REASONING}\s*{end}\s*"
        bare = probe(render, style)
        # A prompt that opens reasoning shows whether the model writes it on lines of its own.
        line = "\n" * bare.endswith(f"{reasoning.start}\n")
        plain = (
            reasoning.start
            + (reasoning.label or line)
            + PROBE_REASONING
            + line
            + (reasoning.end or "\n\n")
            + 2 * line
        )
        # What the template writes before a call in place of reasoning: an empty pair of markers, or white space.
        shared = len(os.path.commonprefix([bare, probe(render, style, "", PROBE_REASONING)]))
        space = re.match(rf"(\s*){call}", bare[shared:])
        empty = rf"({start}\s*)?{end}\s*|" if reasoning.end else ""
        self._no_reasoning = re.compile(rf"({empty}{re.escape(space[1]) if space else ''})\Z")
        # Qwen3.5's template writes an empty pair before a call only until the user speaks again.
        self._empty = learn(rf"{start}\s*{end}\s*", "", "") if reasoning.end else ""
        self.drops_empty_reasoning = self._empty + self._call_marker not in probe(
            render, style, asks_again=True
        ) and bool(self._empty)
        self._thought = learn(thought, "", PROBE_REASONING) or plain
        self._text = learn(rf"{PROBE_TEXT}\s*", PROBE_TEXT, "") or PROBE_TEXT
        self._both = (
            learn(rf"{thought}{PROBE_TEXT}\s*", PROBE_TEXT, PROBE_REASONING) or self._thought + self._text
        )

    def text_before_calls(self, chat: Chat) -> Chat:
        return self._before_calls(chat, "text", lambda message: self._text if text_of(message) else "")

    def reasoning_before_calls(self, chat: Chat) -> Chat:
        def layout(message: Json) -> str:
            return (
                (self._both if text_of(message) else self._thought)
                if message.get("reasoning_content")
                else ""
            )

        return self._before_calls(chat, "reasoning", layout)

    def empty_reasoning_before_calls(self, chat: Chat) -> Chat:
        def layout(message: Json) -> str:
            inline = self._reasoning.end in text_of(message)
            return (
                ""
                if message.get("reasoning_content") or inline
                else self._empty + self._text * bool(text_of(message))
            )

        return self._before_calls(chat, "empty", layout)

    def reasoning_as_text(self, chat: Chat) -> Chat:
        """For the turns whose reasoning must be kept. Its markers are hidden, or the template would cut it out."""

        def folded(message: Json) -> Json:
            rest = {key: value for key, value in message.items() if key != "reasoning_content"}
            return {**rest, "content": self._write(self._thought, message) + text_of(message)}

        messages = [
            folded(m) if m.get("reasoning_content") and m.get(KEEPS_REASONING) else m for m in chat.messages
        ]
        return self.hide_markers(replace(chat, messages=messages))

    def hide_markers(self, chat: Chat) -> Chat:
        """Templates drop whatever comes before the end of reasoning in an assistant's text."""
        messages, edits = chat.messages, chat.edits
        for index, marker in enumerate(filter(None, (self._reasoning.start, self._reasoning.end))):
            hidden = f"{_NONCE}m{index}_"
            changed = [
                {**m, "content": text_of(m).replace(marker, hidden)}
                if m.get("role") == "assistant" and marker in text_of(m)
                else m
                for m in messages
            ]
            if changed != messages:
                messages, edits = changed, (*edits, methodcaller("replace", hidden, marker))
        return replace(chat, messages=messages, edits=edits)

    def _before_calls(self, chat: Chat, kind: str, layout_of: Callable[[Json], str]) -> Chat:
        """Takes the texts out of each turn that has calls and a layout, and marks the name of its first call."""
        messages: list[Json] = []
        texts: list[str] = []
        for message in chat.messages:
            if not (message.get("tool_calls") and (layout := layout_of(message))):
                messages.append(message)
                continue
            first, *others = message["tool_calls"]
            name = f"{_NONCE}{kind}{len(texts)}_{first['function']['name']}"
            texts.append(self._write(layout, message))
            kept = {
                key: value for key, value in message.items() if key != "reasoning_content" or kind == "text"
            }
            messages.append({**kept, "content": "", "tool_calls": [with_function(first, name=name), *others]})
        if not texts:
            return chat
        return replace(chat, messages=messages, edits=(*chat.edits, partial(self._insert, texts, kind)))

    def _insert(self, texts: list[str], kind: str, prompt: str) -> str:
        pending = dict(enumerate(texts))
        *pieces, last = re.split(f"{_NONCE}{kind}([0-9]+)_", prompt)
        result = []
        for before, index in zip(pieces[::2], pieces[1::2], strict=True):
            at = before.rfind(self._call_marker, -_LOOK_BACK_CHARACTERS)
            # A name comes again with the call's result.
            if at < 0 or int(index) not in pending:
                result.append(before)
                continue
            empty = self._no_reasoning.search(before, max(at - _LOOK_BACK_CHARACTERS, 0), at)
            kept = empty.start() if empty and kind != "text" else at
            result += [before[:kept], pending.pop(int(index)), before[at:]]
        return "".join([*result, last])

    @staticmethod
    def _write(layout: str, message: Json) -> str:
        texts = {PROBE_TEXT: text_of(message), PROBE_REASONING: str(message.get("reasoning_content"))}
        return _PROBED.sub(lambda match: texts[match[0]], layout)

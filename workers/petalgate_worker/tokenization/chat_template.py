"""A model's chat template, with the formats that it implies, made to show the whole of any chat."""

import contextlib
import functools
import json
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from petalgate_common.chat_formats import registry, rewrites
from petalgate_common.chat_formats.spec import Chat, Json
from petalgate_common.errors import StartupError
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.tokenization import detection
from petalgate_worker.tokenization.lost_text import (
    KEEPS_REASONING,
    Damage,
    Marks,
    flag_reasoning,
    schema_words,
)
from petalgate_worker.tokenization.past_turns import PastTurns
from petalgate_worker.tokenization.rendering import render_template
from petalgate_worker.tokenization.role_alternation import alternate_roles

_Rewrite = Callable[[Chat], Chat]
_CONTINUED = str(10**20 + secrets.randbelow(10**20))
_CHECKED_TOOLS, _MAX_KEPT_CHARACTERS = 1024, 2**14
_MAX_REWRITES = 16


class ChatTemplate:
    """Renders chats on the tokenizer's threads.

    It first renders a marked copy. If the template refuses that, or drops or moves a text, it finds the fewest
    rewrites that mend it. The prompt depends on nothing but the chat.
    """

    def __init__(
        self,
        templates: Any,
        tokens: Collection[str],
        tool_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self._plain = functools.partial(render_template, templates)
        detected, self._style = detection.detect_tool_format(self._plain)
        # None: the model gets the built-in prompt.
        self.tool_format = detected if tool_format == "auto" else registry.TOOL_FORMATS.get(tool_format)
        self.shows_tools = detection.shows_tools(self._plain, self._style)
        source = str(templates.chat_template) + detection.probe(self._plain, self._style, "t", "r")
        self.reasoning = (
            registry.REASONING_FORMATS.get(reasoning_format)
            or (self.tool_format and self.tool_format.reasoning)
            or detection.detect_reasoning_format(
                source, tokens, getattr(templates, "response_template", None)
            )
        )
        if self.tool_format and self.tool_format.reasoning not in (None, self.reasoning):
            name = self.tool_format.name
            raise StartupError(
                f"--reasoning-format must be auto with the tool format {name}, which has its own"
            )
        self._written = self.tool_format or registry.BUILT_IN
        self._past = PastTurns(self._plain, self._style, self._written, self.reasoning)
        self._shown_tool = functools.lru_cache(_CHECKED_TOOLS)(self._show_tool)

    def render(self, chat: Chat, variables: Json, *, as_text: bool = False, continued: bool = False) -> str:
        chat, begun = replace(chat, messages=flag_reasoning(chat.messages)), ""
        if continued:
            *earlier, last = chat.messages
            begun, variables = rewrites.text_of(last), {**variables, "add_generation_prompt": False}
            chat = replace(chat, messages=[*earlier, {**last, "content": _CONTINUED}])
        # A gRPC caller may give tools and calls in a shape of the template's own, which no rewrite can read.
        chat, chosen = self._prepare(chat, variables, as_text) if _has_openai_shape(chat) else (chat, [])
        try:
            prompt = self._render(chat, variables, chosen)
        except Exception as error:
            raise _refusal(error) from error
        return prompt.partition(_CONTINUED)[0] + begun if continued else prompt

    def _prepare(self, chat: Chat, variables: Json, as_text: bool) -> tuple[Chat, list[_Rewrite]]:
        always: list[_Rewrite] = []
        if as_text:
            always = [
                self._calls_as_text,
                functools.partial(rewrites.tools_as_text, tool_format=self._written),
            ]
        elif self.shows_tools:
            texts = map(json.dumps, chat.tools)
            shown = [
                (self._shown_tool if len(t) < _MAX_KEPT_CHARACTERS else self._show_tool)(t) for t in texts
            ]
            chat = replace(chat, tools=shown)
            always = [self._written.rewrite] if self._written.rewrite else []
            always += [self._past.empty_reasoning_before_calls] * self._past.drops_empty_reasoning
        return chat, self._fit(chat, variables, always)

    def _fit(self, chat: Chat, variables: Json, always: list[_Rewrite]) -> list[_Rewrite]:
        marks = Marks()
        marked = marks.chat(chat, self.reasoning)
        refusals: list[Exception] = []

        def damage(chosen: list[_Rewrite]) -> Damage:
            try:
                return marks.damage(self._render(marked, variables, always + chosen))
            except Exception as error:
                refusals.append(error)
                return Damage(refused=True)

        chosen: list[_Rewrite] = []
        current, least = _rewritten(marked, always), damage([])
        gentle, drastic = self._rewrites()
        # One rewrite can make an earlier one useful, so the search starts again after each.
        while any(least) and len(chosen) < _MAX_REWRITES:
            for rewrite in gentle + drastic * bool(least.refused or least.lost):
                changed = rewrite(current)
                # A refusal can take several rewrites to end, so none is judged until it has.
                if changed != current and ((found := damage([*chosen, rewrite])) < least or least.refused):
                    chosen, current, least = [*chosen, rewrite], changed, found
                    break
            else:
                break
        if least.refused:
            raise _refusal(refusals[0])
        if least.lost:
            lost = marks.lost(self._render(marked, variables, always + chosen))
            raise InvalidRequestError(f"the model's chat template drops {lost[0]}")
        for index in reversed(range(len(chosen) - 1)):
            if damage(fewer := chosen[:index] + chosen[index + 1 :]) <= least:
                chosen = fewer
        return always + chosen

    def _rewrites(self) -> tuple[list[_Rewrite], list[_Rewrite]]:
        """Those that keep the model's own forms, and those that are only better than a loss. Each in order."""
        gentle: list[_Rewrite] = [
            rewrites.merge_system,
            rewrites.later_system_as_user,
            _arguments_as_objects,
            _with_reasoning_key,
            rewrites.one_call_per_turn,
            self._past.reasoning_before_calls,
            self._past.text_before_calls,
            self._past.hide_markers,
        ]
        drastic: list[_Rewrite] = [
            functools.partial(rewrites.tools_as_text, tool_format=self._written, native_results=True),
            rewrites.system_as_user,
            _alternating,
            self._calls_as_text,
            self._past.reasoning_as_text,
            self._single_message,
        ]
        return gentle, drastic

    def _calls_as_text(self, chat: Chat) -> Chat:
        return rewrites.calls_as_text(chat, self._written)

    def _single_message(self, chat: Chat) -> Chat:
        chat = rewrites.tools_as_text(self._past.reasoning_as_text(self._calls_as_text(chat)), self._written)
        texts = [f"{message.get('role')}: {rewrites.text_of(message)}" for message in chat.messages]
        return (
            replace(chat, messages=[{"role": "user", "content": rewrites.join_texts(*texts)}])
            if texts[1:]
            else chat
        )

    def _render(self, chat: Chat, variables: Json, chosen: Sequence[_Rewrite]) -> str:
        chat = _rewritten(chat, chosen)
        messages = [{k: v for k, v in message.items() if k != KEEPS_REASONING} for message in chat.messages]
        return self._plain(self._style.apply(replace(chat, messages=messages)), variables)

    def _show_tool(self, text: str) -> Json:
        """Some templates write a schema in their own way. Where that fails, the description gets it as JSON."""
        tool: Json = json.loads(text)
        function = tool["function"]
        marks, parameters = Marks(), {"type": "object", "properties": {}}
        with contextlib.suppress(Exception):
            prompt = self._plain(Chat([{"role": "user", "content": "q"}], [marks.descriptions(tool)]), {})
            spelt = ((word, json.dumps(word)[1:-1]) for word in schema_words(function.get("parameters")))
            if not marks.lost(prompt) and all(
                plain in prompt or escaped in prompt for plain, escaped in spelt
            ):
                return tool
            parameters = function["parameters"]
        schema = json.dumps(function.get("parameters"), ensure_ascii=False)
        description = rewrites.join_texts(str(function.get("description") or ""), f"Parameters: {schema}")
        return rewrites.with_function(tool, description=description, parameters=parameters)


def _has_openai_shape(chat: Chat) -> bool:
    lists = [chat.tools, *(message.get("tool_calls") or [] for message in chat.messages)]
    items = [item for each in lists for item in (each if isinstance(each, list) else [None])]
    functions = [item.get("function") if isinstance(item, dict) else None for item in items]
    return all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions)


def _refusal(error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"the model's chat template refuses these messages: {error}")


def _rewritten(chat: Chat, chosen: Sequence[_Rewrite]) -> Chat:
    return functools.reduce(lambda current, rewrite: rewrite(current), chosen, chat)


def _arguments_as_objects(chat: Chat) -> Chat:
    """For the arguments of a call that was cut short, which are no JSON."""

    def whole(call: Json) -> Json:
        if isinstance(arguments := call["function"].get("arguments", {}), dict):
            return call
        return rewrites.with_function(call, arguments={"arguments": arguments})

    messages = [
        {**m, "tool_calls": list(map(whole, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


def _with_reasoning_key(chat: Chat) -> Chat:
    messages = [{"reasoning_content": "", **m} if m.get("role") == "assistant" else m for m in chat.messages]
    return replace(chat, messages=messages)


def _alternating(chat: Chat) -> Chat:
    return replace(chat, messages=alternate_roles(chat.messages))

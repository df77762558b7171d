"""Runs a chat template, in transformers' Jinja environment with what published templates need beyond it."""

import functools
import json
from collections.abc import Callable
from typing import Any

from jinja2 import Template
from jinja2.filters import do_dictsort
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from petalgate_common.chat_formats.spec import Chat, Json

# A chat and the template's other variables, to the prompt. It raises whatever the template does.
Render = Callable[[Chat, Json], str]


class _Arguments(dict[str, Any]):
    """An object in a call's arguments. Its keys stay in the order in which the model wrote them."""


def render_template(templates: Any, chat: Chat, variables: Json) -> str:
    """`templates` is a transformers tokenizer, or what a GGUF file has in its place."""
    # Not `apply_chat_template`, whose own arguments, `chat_template` among them, a client could then set.
    tools = chat.tools or None
    given = {"add_generation_prompt": True, "documents": None, **variables, "tools": tools}
    if "enable_thinking" in given:
        # DeepSeek's and Kimi's name for it.
        given.setdefault("thinking", given["enable_thinking"])
    given |= {**templates.special_tokens_map, "messages": chat.messages}
    prompt = _compile(templates.get_chat_template(tools=tools)).render(_copy(given))
    return functools.reduce(lambda text, edit: edit(text), chat.edits, prompt)


@functools.lru_cache(8)
def _compile(source: str) -> Template:
    environment = _compile_jinja_template("").environment.overlay()
    # Kimi's template appends to lists. A template gets copies, so it can change nothing of ours.
    environment.is_safe_attribute = functools.partial(SandboxedEnvironment.is_safe_attribute, environment)
    environment.filters = {**environment.filters, "from_json": json.loads, "dictsort": _dictsort}
    template: Template = environment.from_string(source)
    return template


def _dictsort(value: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
    return list(value.items()) if isinstance(value, _Arguments) else do_dictsort(value, *args, **kwargs)


def _copy(value: Any, mapping: type[dict[str, Any]] = dict) -> Any:
    if isinstance(value, list):
        return [_copy(item, mapping) for item in value]
    if isinstance(value, dict):
        return mapping({k: _copy(v, _Arguments if k == "arguments" else mapping) for k, v in value.items()})
    return value

"""Ways to say the same chat to a template that refuses or drops a part of it. None of them loses any text."""

import json
from dataclasses import replace
from itertools import groupby

from petalgate_common.chat_formats.spec import Chat, Json, ToolFormat
from petalgate_common.chat_formats.writing import write_calls

_TOOL_PROMPT = """You can call these tools:
{tools}

To call one, reply with:
{example}
{results}If you need no tool, answer in plain words."""
_RESULTS_AS_TEXT = "Its result comes back inside <tool_response> tags. "


def text_of(message: Json) -> str:
    return str(message.get("content") or "")


def functions_of(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls") or []]


def with_function(item: Json, **fields: object) -> Json:
    """A copy of a call or a tool, with these fields of its function replaced."""
    return {**item, "function": {**item["function"], **fields}}


def first_turn(messages: list[Json]) -> int:
    """The index of the first message that is no system text."""
    return next((i for i, message in enumerate(messages) if message.get("role") != "system"), len(messages))


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def merge_system(chat: Chat) -> Chat:
    """The system texts at the start become one."""
    if (start := first_turn(chat.messages)) < 2:
        return chat
    merged = {"role": "system", "content": join_texts(*map(text_of, chat.messages[:start]))}
    return replace(chat, messages=[merged, *chat.messages[start:]])


def later_system_as_user(chat: Chat) -> Chat:
    start = first_turn(chat.messages)
    later = [{**m, "role": "user"} if m.get("role") == "system" else m for m in chat.messages[start:]]
    return replace(chat, messages=chat.messages[:start] + later)


def system_as_user(chat: Chat) -> Chat:
    """The system texts at the start go before the text of the first user's turn."""
    if not (start := first_turn(chat.messages)):
        return chat
    system, rest = chat.messages[:start], chat.messages[start:]
    user = rest.pop(0) if rest and rest[0].get("role") == "user" else {"role": "user"}
    return replace(chat, messages=[{**user, "content": join_texts(*map(text_of, [*system, user]))}, *rest])


def one_call_per_turn(chat: Chat) -> Chat:
    """Each call gets a turn of its own, with its result after it."""
    messages, rest = [], chat.messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls") or []) < 2:
            messages.append(message)
            continue
        results = []
        while rest and rest[-1].get("role") == "tool":
            results.append(rest.pop())
        for call in calls:
            messages.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            own = (i for i, result in enumerate(results) if result.get("tool_call_id") == call.get("id"))
            if (index := next(own, None)) is not None:
                messages.append(results.pop(index))
        messages += results
    return replace(chat, messages=messages)


def tools_as_text(chat: Chat, tool_format: ToolFormat, *, native_results: bool = False) -> Chat:
    """The tools are listed in the system text."""
    if not chat.tools:
        return chat
    example = write_calls(tool_format, [{"name": "TOOL NAME", "arguments": {"KEY": "VALUE"}}])
    prompt = _TOOL_PROMPT.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools),
        example=example.replace('{"KEY": "VALUE"}', "{...}"),
        results="" if native_results else _RESULTS_AS_TEXT,
    )
    start = min(first_turn(chat.messages), 1)
    system = {"role": "system", "content": join_texts(*map(text_of, chat.messages[:start]), prompt)}
    return replace(chat, messages=[system, *chat.messages[start:]], tools=[])


def calls_as_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """Calls become the assistant's text, and results the user's."""
    messages: list[Json] = []
    for is_result, group in groupby(chat.messages, lambda message: message.get("role") == "tool"):
        if is_result:
            results = (f"<tool_response>\n{text_of(result)}\n</tool_response>" for result in group)
            messages.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            messages.append({key: value for key, value in message.items() if key != "tool_calls"})
            if functions := functions_of(message):
                texts = text_of(message), write_calls(tool_format, functions)
                messages[-1]["content"] = "\n".join(filter(None, texts))
    return replace(chat, messages=messages)

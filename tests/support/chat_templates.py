"""A short chat template for each tool format, written from what the families' own templates render."""

import re
from typing import NamedTuple

_MACROS = """
{%- macro plain(v) %}{{ v if v is string else v | tojson }}{% endmacro -%}
{%- macro python(v) %}{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}{% endmacro -%}
{%- macro kind(v) %}{{ 'string' if v is string else 'null' if v is none else 'boolean' if v is boolean
  else 'number' if v is number else 'object' if v is mapping else 'array' }}{% endmacro -%}
{%- macro quoted(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ quoted(x) }}{{ ',' * (not loop.last) }}
  {%- endfor %}{{ '}' }}
  {%- elif v is sequence %}[{% for x in v %}{{ quoted(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}{% endmacro -%}
{%- macro nested(v) %}{% set p = ']<]minimax[>[' %}{% if v is mapping %}{% for k, x in v.items() -%}
  {{ p }}<{{ k }}>{{ nested(x) }}{{ p }}</{{ k }}>{% endfor %}
  {%- elif v is sequence and v is not string %}{% for x in v %}{{ p }}<item>{{ nested(x) }}{{ p }}</item>{% endfor %}
  {%- else %}{{ plain(v) }}{% endif %}{% endmacro -%}
"""
_CHAT = """{% if tools %}<|im_start|>tools{{ tools | tojson }}<|im_end|>{% endif -%}
{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' -%}
{% if m.reasoning_content %}THOUGHT{% endif %}ANSWER{% if m.tool_calls %}OPENING{% for c in m.tool_calls -%}
{% set name, args = c.function.name, c.function.arguments %}CALL{% if not loop.last %}BETWEEN{% endif %}{% endfor -%}
CLOSING{% endif %}FINISH{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}<|im_end|>{% endfor -%}
{% if add_generation_prompt %}<|im_start|>assistant:{{ opening }}{% endif %}"""
_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"


class Family(NamedTuple):
    template: str
    # The markers that are single tokens.
    tokens: tuple[str, ...]


def _family(call, tokens, opening="", between="\n", closing="", **parts):
    parts = {"thought": _THOUGHT, "answer": "{{ m.content }}", "finish": "", **parts}
    parts |= {"opening": opening, "between": between, "closing": closing}
    call = call.replace("NAME", "{{ name }}").replace("JSON", "{{ args | tojson }}")
    call = call.replace("EACH", "{% for k, v in args.items() %}").replace("DONE", "{% endfor %}")
    template = re.sub("[A-Z]{4,}", lambda match: {**parts, "call": call}[match[0].lower()], _CHAT)
    # Jinja would drop a line break that follows a tag.
    template = template.replace("-%}\n", "-%}").replace("\n", "{{ '\\n' }}")
    return Family(
        _MACROS + template, (*tokens.split(), *["<think>", "</think>"] * (parts["thought"] == _THOUGHT))
    )


def _dsml(block):
    return _family(
        '<｜DSML｜invoke name="NAME">\nEACH<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        "{{ plain(v) }}</｜DSML｜parameter>\nDONE</｜DSML｜invoke>",
        "｜DSML｜",
        f"<｜DSML｜{block}>\n",
        closing=f"\n</｜DSML｜{block}>",
    )


_OBJECT = '{"name": "NAME", "arguments": JSON}'
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
)
_M3 = "]<]minimax[>["
_HARMONY = """{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif -%}
{% for m in messages %}{% if m.tool_calls %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name -}}
<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

FAMILIES = {
    "hermes": _family(f"<tool_call>\n{_OBJECT}\n</tool_call>", "<tool_call> </tool_call>"),
    "nemotron": _family(_OBJECT, "", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "qwen-xml": _family(
        "<tool_call>\n<function=NAME>\nEACH<parameter={{ k }}>\n{{ python(v) }}\n</parameter>\nDONE"
        "</function>\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "harmony": Family(
        _HARMONY, ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>")
    ),
    "deepseek-v3": _family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{{ '' + args }}\n```<｜tool▁call▁end｜>",
        _DEEPSEEK,
        "<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": _family(
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>",
        _DEEPSEEK,
        "<｜tool▁calls▁begin｜>",
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "glm": _family(
        "<tool_call>NAMEEACH<arg_key>{{ k }}</arg_key><arg_value>{{ plain(v) }}</arg_value>DONE</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        between="",
    ),
    "minimax-m1": _family(_OBJECT, "", "<tool_calls>\n", closing="\n</tool_calls>"),
    "minimax-m2": _family(
        '<invoke name="NAME">\nEACH<parameter name="{{ k }}">{{ plain(v) }}</parameter>\nDONE</invoke>',
        "<minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n",
        closing="\n</minimax:tool_call>",
    ),
    "minimax-m3": _family(
        f'{_M3}<invoke name="NAME">{{{{ nested(args) }}}}{_M3}</invoke>',
        f"{_M3} <tool_call> </tool_call> <mm:think> </mm:think>",
        f"{_M3}<tool_call>\n",
        closing=f"\n{_M3}</tool_call>",
        thought="<mm:think>{{ m.reasoning_content }}</mm:think>",
    ),
    "kimi-k2": _family(
        "<|tool_call_begin|>{{ c.id if ':' in c.id else 'functions.' + name + ':0' }}"
        "<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> "
        "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "kimi-k3": _family(
        '<|open|>call tool="NAME" index="{{ loop.index }}"<|sep|>EACH<|open|>argument key="{{ k }}" '
        'type="{{ kind(v) }}"<|sep|>{{ plain(v) }}<|close|>argument<|sep|>DONE<|close|>call<|sep|>',
        "<|open|> <|close|> <|sep|>",
        "<|open|>tools<|sep|>",
        "",
        "<|close|>tools<|sep|>",
        thought="<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>",
        finish="<|close|>message<|sep|>",
    ),
    "gemma4": _family(
        "<|tool_call>call:NAME{{ quoted(args) }}<tool_call|>",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        between="",
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "mistral": _family(_OBJECT, "[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]"),
    "mistral-args": _family(
        "[TOOL_CALLS]NAME[ARGS]JSON",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        between="",
        thought="[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "mistral-call-id": _family(
        "[TOOL_CALLS]NAME[CALL_ID]{{ c.id if c.id | length == 9 else raise_exception('id') }}[ARGS]JSON",
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        between="",
    ),
    "llama3-function": _family("<function=NAME>JSON</function>", "", between=""),
    "llama3": _family(
        "{{ raise_exception('one call') if not loop.last }}" + '{"name": "NAME", "parameters": JSON}', ""
    ),
}

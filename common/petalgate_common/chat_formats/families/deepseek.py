"""DeepSeek: JSON in V3, R1 and V3.1, and tags (DSML) in V3.2 and V4."""

from dataclasses import replace

from petalgate_common.chat_formats.spec import TaggedArguments, ToolFormat

_V3 = ToolFormat(
    "deepseek-v3",
    trigger="<｜tool▁calls▁begin｜>",
    opening="<｜tool▁calls▁begin｜>",
    call_start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    call_end="\n```<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_V3_1 = replace(
    _V3,
    name="deepseek-v3.1",
    call_start="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    separator="",
)


def _dsml(name: str, block: str) -> ToolFormat:
    is_string = dict.fromkeys(("null", "boolean", "number", "array", "object"), "false") | {"string": "true"}
    return ToolFormat(
        name,
        trigger=f"<｜DSML｜{block}>",
        opening=f"<｜DSML｜{block}>\n",
        call_start='<｜DSML｜invoke name="$name">\n',
        arguments=TaggedArguments(
            '<｜DSML｜parameter name="$key" string="$type">', "</｜DSML｜parameter>", types=is_string
        ),
        call_end="</｜DSML｜invoke>",
        closing=f"\n</｜DSML｜{block}>",
    )


FORMATS = (_V3, _V3_1, _dsml("deepseek-v3.2", "function_calls"), _dsml("deepseek-v4", "tool_calls"))

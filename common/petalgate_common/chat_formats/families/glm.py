"""GLM 4.5 and later. From 4.7 on it has no line breaks."""

from petalgate_common.chat_formats.spec import TaggedArguments, ToolFormat

FORMATS = (
    ToolFormat(
        "glm",
        trigger="<tool_call>",
        call_start="<tool_call>$name\n",
        arguments=TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>"),
        call_end="</tool_call>",
        stop_tokens=("<|observation|>",),
    ),
)

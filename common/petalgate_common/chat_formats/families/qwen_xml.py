"""The XML of Qwen3-Coder and Qwen3.5, which Nemotron 3 and Step 3.5 share."""

from petalgate_common.chat_formats.spec import TaggedArguments, ToolFormat

FORMATS = (
    ToolFormat(
        "qwen-xml",
        trigger="<tool_call>",
        call_start="<tool_call>\n<function=$name>\n",
        arguments=TaggedArguments("<parameter=$key>", "</parameter>", padded=True),
        call_end="</function>\n</tool_call>",
    ),
)

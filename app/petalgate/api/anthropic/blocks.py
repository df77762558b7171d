"""The messages of a request, with their content blocks, and their conversion to chat turns."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from petalgate.api.hosted_history import hosted_text
from petalgate.api.media import note_media, refuse_media
from petalgate.api.reasoning import unpack_reasoning
from petalgate.api.request_schema import RequestSchema
from petalgate.chat.conversation import Call, Turn
from petalgate_common.chat_formats.rewrites import join_texts

# Claude Code puts this in a system block that differs in each request, so no prefix would ever be reused.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(RequestSchema):
    type: Literal["text"]
    text: str


Texts = str | Annotated[list[Annotated[TextBlock, BeforeValidator(refuse_media)]], Field(fail_fast=True)]


class DocumentSource(RequestSchema):
    type: Literal["text", "content"]
    data: str = ""
    content: Texts = ""


class DocumentBlock(RequestSchema):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return join_texts(self.title, self.context, self.source.data, _text_of(self.source.content))


class SearchResultBlock(RequestSchema):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Texts = ""

    @property
    def text(self) -> str:
        return join_texts(self.title, self.source, _text_of(self.content))


class ToolReferenceBlock(RequestSchema):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


_Readable = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


def _hosted_as_text(block: Any) -> Any:
    return {"type": "text", "text": f"\n{text}\n"} if (text := hosted_text(block)) else block


class ThinkingBlock(RequestSchema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(RequestSchema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(RequestSchema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        str
        | Annotated[
            list[Annotated[_Readable, Field(discriminator="type"), BeforeValidator(_hosted_as_text)]],
            Field(fail_fast=True),
        ],
        BeforeValidator(note_media),
    ] = ""
    is_error: bool = False
    status: str = "completed"

    def turn(self) -> Turn:
        text = _text_of(self.content)
        return Turn(
            "tool",
            f"Error: {text}" if self.is_error or self.status == "failed" else text,
            call_id=self.tool_use_id,
        )


_Block = Annotated[
    _Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    BeforeValidator(refuse_media),
    BeforeValidator(_hosted_as_text),
]


class InputMessage(RequestSchema):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        misplaced = ToolResultBlock if self.role == "assistant" else ThinkingBlock | ToolUseBlock
        for block in self.blocks():
            if isinstance(block, misplaced):
                raise ValueError(f"a {block.type} block cannot be in a message whose role is {self.role}")
        return self

    def blocks(self) -> list[_Block]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def _text_of(content: str | Sequence[_Readable]) -> str:
    return content if isinstance(content, str) else join_texts(*(block.text for block in content))


def system_text(content: str | Sequence[_Readable]) -> str:
    texts = [content] if isinstance(content, str) else [block.text for block in content]
    return join_texts(
        *(text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
    )


def turns_of(messages: Sequence[InputMessage]) -> Iterator[Turn]:
    """Neighbours of one role are one turn, as at Anthropic."""
    for role, group in groupby(messages, lambda message: message.role):
        blocks = [block for message in group for block in message.blocks()]
        readable = [block for block in blocks if isinstance(block, _Readable)]
        results = [block.turn() for block in blocks if isinstance(block, ToolResultBlock)]
        yield from results
        if role == "assistant":
            thoughts = (
                b.thinking or unpack_reasoning(b.signature) for b in blocks if isinstance(b, ThinkingBlock)
            )
            uses = (block for block in blocks if isinstance(block, ToolUseBlock))
            calls = tuple(Call(use.id, use.name, json.dumps(use.input)) for use in uses)
            # Citations cut one text into blocks, and a call stands between two texts.
            text = _text_of(readable) if calls else "".join(block.text for block in readable)
            yield Turn(role, text, None, join_texts(*thoughts), calls)
        elif readable or not results:
            yield Turn(role, system_text(readable) if role == "system" else _text_of(readable))

"""The description of a format, from which its grammar, its parser and its detection all follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """What a chat template is given, and the edits to make to the text that it renders."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    edits: tuple[Callable[[str], str], ...] = ()


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply reads `start label REASONING end answer_start ANSWER answer_end CALLS reply_end`."""

    name: str
    start: str
    end: str
    label: str = ""
    answer_start: str = ""
    answer_end: str = ""
    reply_end: str = ""
    # The reply is any number of messages, each with a header that names its channel.
    channels: bool = False

    @property
    def texts(self) -> tuple[str, ...]:
        return self.start, self.end, self.answer_start, self.answer_end, self.reply_end


THINK = ReasoningFormat("think", "<think>", "</think>")
NO_REASONING = ReasoningFormat("none", "", "")


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""

    compact: bool = False


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, but keys are bare, and a string stands unescaped between two of `quote`."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument reads `start VALUE end after`. A string stands unescaped, and any other value is JSON."""

    # With `$key`, and with `$type` where the format states the value's type.
    start: str
    end: str
    after: str = "\n"
    # The value has a line break on each side, which is no part of it.
    padded: bool = False
    # For each of JSON's six types, the text of `$type`.
    types: Mapping[str, str] = field(default_factory=dict, hash=False)
    # If set, objects and arrays are tags too, and this is the key of an array's elements.
    item_key: str = ""


@dataclass(frozen=True)
class ToolFormat:
    """Calls read `opening CALL (separator CALL)* closing`, and each is `call_start ARGUMENTS call_end`.

    `call_start` has `$name`, and may have `$index` or `$id`. A line break may be left out of any of these texts.
    """

    name: str
    # Once the model has written this start of the calls, their grammar applies. Empty if nothing marks them.
    trigger: str
    call_start: str
    call_end: str = ""
    arguments: JsonArguments | QuotedArguments | TaggedArguments = JsonArguments()
    opening: str = ""
    # None where the model makes one call at a time.
    separator: str | None = "\n"
    closing: str = ""
    # Other spellings of `call_start` that the model may use.
    other_starts: tuple[str, ...] = ()
    # Tokens that end a reply, which a model's files do not always list.
    stop_tokens: tuple[str, ...] = ()
    # The id that the template needs for a past call: with `$name` and `$index`, or `$id` for nine characters.
    past_id: str = ""
    reasoning: ReasoningFormat | None = None
    # Where the template does not write a call as the model does: how to recognise it, and how to mend a chat.
    signature: str = ""
    rewrite: Callable[[Chat], Chat] | None = None

    @property
    def is_json_object(self) -> bool:
        """Whether a call is one JSON object that has the name in it."""
        return '{"name"' in self.call_start

    @property
    def texts(self) -> tuple[str, ...]:
        own = [self.opening, self.call_start, *self.other_starts, self.call_end, self.closing]
        return *own, *(text for text in vars(self.arguments).values() if isinstance(text, str))

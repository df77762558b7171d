"""`petalgate chat`: a conversation at a terminal, or one reply in a pipe."""

import contextlib
import io
import json
import sys
import time
from dataclasses import dataclass

import click

from petalgate.cli.terminal.client import ApiClient, CallError
from petalgate.cli.terminal.escaping import one_line, printable
from petalgate.cli.terminal.schemas import ModelList
from petalgate.cli.terminal.settings import ChatSettings
from petalgate_common.errors import StartupError
from petalgate_common.process import ERROR_PREFIX

_MAX_INPUT_BYTES = 2**24
_EXIT_INTERRUPTED = 130
_HELP = "Ctrl-C stops a reply, /retry asks again, /new starts over, and /quit or Ctrl-D leaves."

_Messages = list[dict[str, str]]


@dataclass
class _Reply:
    text: str = ""
    tokens: int = 0
    finish: str | None = None
    first_seconds: float | None = None
    seconds: float = 0

    def summary(self) -> str:
        facts = ["reached the token limit"] if self.finish == "length" else []
        if self.first_seconds is not None:
            facts.append(f"first token in {self.first_seconds:.2f} s")
            if self.tokens > 1 and self.seconds > self.first_seconds:
                facts.append(f"{(self.tokens - 1) / (self.seconds - self.first_seconds):.1f} tokens/s")
        return ", ".join([*facts, f"{self.tokens} token{'s' * (self.tokens != 1)}"])


def chat(settings: ChatSettings) -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    client = ApiClient(settings)
    try:
        if settings.prompt is None and sys.stdin and sys.stdin.isatty():
            _interactive(client, settings)
        else:
            _stream_reply(client, settings, [{"role": "user", "content": _question(settings)}], _Reply())
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


def _question(settings: ChatSettings) -> str:
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1) if sys.stdin and not sys.stdin.isatty() else b""
    if len(data) > _MAX_INPUT_BYTES:
        raise StartupError("standard input is larger than 16 MiB")
    try:
        # PowerShell writes its files as UTF-16.
        piped = data.decode(json.detect_encoding(data)).strip("\r\n")
    except UnicodeDecodeError as error:
        raise StartupError(f"standard input is not UTF-8 text (byte {error.start})") from error
    if not (question := "\n\n".join(filter(None, [settings.prompt, piped]))).strip():
        raise StartupError("there is nothing to ask: give PROMPT, or text on standard input")
    return question


def _served(client: ApiClient) -> ModelList:
    return client.validate(ModelList, client.get("/v1/models"))


def only_chat_model(models: ModelList) -> str | None:
    """None while no model is served."""
    if not (served := models.data):
        return None
    chats = [each for each in served if each.kind == "chat"] or [each for each in served if not each.kind]
    if not chats:
        others = ", ".join(f"{each.id} ({each.kind})" for each in served)
        raise CallError(f"no chat model is served, only {others}")
    if len({each.root or each.id for each in chats}) > 1:
        raise CallError(f"choose a model with --model: {', '.join(each.id for each in chats)}")
    return chats[0].root or chats[0].id


def _interactive(client: ApiClient, settings: ChatSettings) -> None:
    with contextlib.suppress(ImportError):
        import readline

        # Else each line of a pasted text would be a message of its own.
        readline.parse_and_bind("set enable-bracketed-paste on")
    served = _served(client)
    # The conversation stays with this model, also if another is loaded meanwhile.
    settings = settings.model_copy(update={"model": settings.model or only_chat_model(served)})
    _note(f"{one_line(settings.model or 'No model yet')} at {client.url}\n{_HELP}")
    history: _Messages = []
    asked: _Messages = []
    while (line := _read_line()) != "/quit":
        if line == "/new":
            history, asked = [], []
            _note("A new conversation.")
        elif line == "/retry" and asked:
            history = _take_turn(client, settings, asked)
        elif line.startswith("/") and line[1:].isalpha():
            _note(_HELP)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            history = _take_turn(client, settings, asked)


def _read_line() -> str:
    try:
        click.echo(err=True)
        return input("> ").strip()
    except KeyboardInterrupt:
        _note("\nCtrl-D leaves.")
        return ""
    except EOFError:
        click.echo(err=True)
        return "/quit"


def _take_turn(client: ApiClient, settings: ChatSettings, messages: _Messages) -> _Messages:
    """Returns the new history. A question that got no answer is dropped, so that roles alternate."""
    reply = _Reply()
    try:
        _stream_reply(client, settings, messages, reply)
        _note(reply.summary())
    except KeyboardInterrupt:
        _note("stopped")
    except CallError as error:
        click.secho(f"{ERROR_PREFIX}{error}", fg="red", err=True)
    return [*messages, {"role": "assistant", "content": reply.text}] if reply.text else messages[:-1]


def _stream_reply(client: ApiClient, settings: ChatSettings, messages: _Messages, reply: _Reply) -> None:
    """Prints the reply as it comes. `reply` keeps what came before an interruption."""
    model = settings.model or only_chat_model(_served(client))
    body = {
        **({"model": model} if model else {}),
        **settings.model_dump(include={"temperature", "max_tokens", "seed"}, exclude_none=True),
        "messages": [{"role": "system", "content": settings.system}] * bool(settings.system) + messages,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started = time.monotonic()
    thinking = False
    try:
        with contextlib.closing(client.stream("/v1/chat/completions", body)) as chunks:
            for chunk in chunks:
                reply.seconds = time.monotonic() - started
                reply.tokens = chunk.usage.completion_tokens if chunk.usage else reply.tokens
                for choice in chunk.choices:
                    reply.finish = choice.finish_reason or reply.finish
                    thought, text = choice.delta.reasoning_content, choice.delta.content
                    if reply.first_seconds is None and (thought or text):
                        reply.first_seconds = reply.seconds
                    if sys.stderr.isatty() and (thought or (text and thinking)):
                        click.secho(printable(thought or "\n\n"), dim=True, nl=False, err=True)
                        thinking = bool(thought)
                    if text:
                        reply.text += text
                        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    finally:
        if reply.text and not reply.text.endswith("\n"):
            print(flush=True)


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)

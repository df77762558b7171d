"""A tokenizer with a chat template, with the gateway's and the worker's chat code around it and no weights."""

import functools
import json
import random
from dataclasses import replace
from types import SimpleNamespace

from petalgate.chat.conversation import Call, Turn
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.structured.grammar import GrammarCompiler, GrammarMatcher
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.chat_templates import FAMILIES
from tests.support.models import EOS, make_tokenizer

# Else a random string or number would hardly ever end.
_CLOSING = (b'"', b",", b"}", b"]")


class ChatModel:
    def __init__(self, template, tokens=(), special=(), kind="byte-level", **options):
        plain = make_tokenizer(kind, template, tokens, special)
        source = SimpleNamespace(
            fetch_tokenizer=lambda: None, load_tokenizer=lambda: plain, generation_config=dict, config={}
        )
        self.tokenizer = tokenizer = Tokenizer(source, len(plain), **options)
        self.state = pb.WorkerState(
            call_format=tokenizer.call_format, chat_format=tokenizer.chat_format, markers=tokenizer.markers
        )
        self._grammars = GrammarCompiler(tokenizer)

    def prompt(self, conversation):
        chat = conversation.chat()
        return self.tokenizer.encode_chat(
            json.loads(chat.messages_json),
            None,
            json.loads(chat.variables_json or "{}"),
            tools_as_text=chat.tools_as_text,
            continue_final_message=chat.continue_final_message,
        )

    def text(self, conversation):
        return self.tokenizer.decode(self.prompt(conversation))

    async def generate(self, conversation, script="", seed=None):
        """The text of a reply that the grammar must let begin with `script`. With a seed it goes on at random."""
        tokenizer, prompt, rng = self.tokenizer, self.prompt(conversation), random.Random(seed)
        constraint = conversation.constraint()
        grammar = constraint and await self._grammars.compile(
            replace(constraint, fallback_grammar="").message()
        )
        matcher = grammar and GrammarMatcher(grammar, tokenizer, prompt, own_markers=True)
        scripted = tokenizer.encode(script, bare=True) + [EOS] * (seed is None)
        tokens, thinking = [], tokenizer.markers.get(tokenizer.reasoning.start)
        while not tokenizer.eos_ids.intersection(tokens[-1:]):
            mask = matcher and matcher.allowed(prompt + tokens)
            if scripted:
                tokens.append(scripted.pop(0))
                # Where one spelling is forced, llguidance allows only the tokenizer's own tokens for it.
                assert not mask or mask[tokens[-1]], (
                    f"the grammar refuses the end of {tokenizer.decode(tokens)!r}"
                )
            elif not mask:
                break
            else:
                tokens.append(
                    self._choose(rng, [t for t, on in enumerate(mask) if on and t != thinking], tokens)
                )
            if matcher:
                matcher.trigger.push(tokenizer.view(True).text_bytes[tokens[-1]])
        return b"".join(tokenizer.view(True).text_bytes[token] for token in tokens).decode()

    def _choose(self, rng, allowed, tokens):
        assert len(tokens) < 20_000
        pieces = self.tokenizer.token_bytes
        if tokens and pieces[tokens[-1]] == b"/" and (markers := [t for t in allowed if len(pieces[t]) > 4]):
            return markers[0]
        # Keeps to the end tag of a raw string once it has begun one.
        tail = b"".join(pieces[token] for token in tokens[-14:])
        for end in (b"</parameter>", b"</arg_value>", b"</"):
            for size in range(len(end) - 1, -1, -1):
                going_on = [t for t in allowed if pieces[t] == end[size : size + 1]]
                if (
                    going_on
                    and tail.endswith(end[:size])
                    and (size or rng.random() < 0.1)
                    and len(allowed) > 20
                ):
                    return going_on[0]
        ends = [t for t in allowed if pieces[t] in _CLOSING or len(pieces[t]) > 4]
        return rng.choice(ends if ends and rng.random() < 0.3 else allowed)

    def parse(self, conversation, *pieces):
        """The assistant's turn that a client would put together."""
        opens = self.tokenizer.opens_reasoning(self.prompt(conversation), own_markers=True)
        parser = conversation.parser(SimpleNamespace(opens_reasoning=opens))
        texts, calls = {"content": "", "reasoning": ""}, []
        for index, piece in enumerate(pieces):
            for kind, text in parser.feed(piece, last=index == len(pieces) - 1):
                if kind == "call":
                    calls.append(
                        Call(
                            conversation.call_id("id", 0, len(calls), parser.written_ids[len(calls)]),
                            text,
                            "",
                        )
                    )
                elif kind == "arguments":
                    calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + text)
                else:
                    texts[kind] += text
        return Turn("assistant", texts["content"], None, texts["reasoning"] or None, tuple(calls))


@functools.cache
def family_model(name):
    template, tokens = FAMILIES[name]
    special = [token for token in tokens if token.startswith(("<|", "["))]
    return ChatModel(template, [token for token in tokens if token not in special], special)

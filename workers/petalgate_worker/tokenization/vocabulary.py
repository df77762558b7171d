"""The bytes that each token stands for."""

import json
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from petalgate_common.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """One entry for each of `size` ids; empty for an id that the tokenizer does not know."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if kinds.isdisjoint({"ByteLevel", "Metaspace", "Replace", "ByteFallback"}):
        raise StartupError("the model's tokenizer is neither byte-level nor SentencePiece; use another")
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    added = tokenizer.get_added_tokens_decoder()
    table = [b""] * size
    for piece, index in tokenizer.get_vocab(with_added_tokens=True).items():
        if index >= size:
            continue
        if "ByteLevel" in kinds:
            mapped = index not in added and all(character in alphabet for character in piece)
            table[index] = bytes(alphabet[character] for character in piece) if mapped else piece.encode()
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            table[index] = bytes.fromhex(byte[1])
        else:
            table[index] = piece.replace("\u2581", " ").encode()
    return table

"""The bytes that each token stands for."""

import json
import re
from typing import Any

from petalgate_proto.process import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """One entry for each of `size` ids; empty for an id that the tokenizer does not know."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" not in kinds and not kinds & {"Metaspace", "Replace", "ByteFallback"}:
        raise StartupError(
            "the model's tokenizer is neither byte-level nor SentencePiece; choose another model"
        )
    alphabet = _byte_level_alphabet()
    added = tokenizer.get_added_tokens_decoder()
    table = [b""] * size
    for piece, index in tokenizer.get_vocab(with_added_tokens=True).items():
        if index >= size:
            continue
        if "ByteLevel" in kinds:
            spelt = index not in added and all(character in alphabet for character in piece)
            table[index] = bytes(alphabet[character] for character in piece) if spelt else piece.encode()
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            table[index] = bytes.fromhex(byte[1])
        else:
            table[index] = piece.replace("\u2581", " ").encode()
    return table


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves; the others take the characters from U+0100 on."""
    printable = [byte for byte in range(33, 256) if not 127 <= byte <= 160 and byte != 173]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}

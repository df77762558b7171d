"""hivemind's protobuf streams and tensors, with the length checks that hivemind leaves out."""

import asyncio
import contextlib
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from hivemind.compression import deserialize_torch_tensor
from hivemind.p2p import P2P
from hivemind.proto import runtime_pb2
from hivemind.proto.p2pd_pb2 import RPCError

from petalgate_worker.swarm.p2p.framing import MAX_HEADER_BYTES, ProtocolError

# A marker, then the length of the message.
_HEADER = struct.Struct(">cQ")
_FLOATS = ("float32", "bfloat16", "float16")
# hivemind's 8-bit readers fail with today's numpy, and one hands unchecked sizes to native code.
_COMPRESSIONS = (runtime_pb2.NONE, runtime_pb2.FLOAT16, runtime_pb2.MEANSTD_16BIT)


def handler_name(method: str) -> str:
    return f"TransformerConnectionHandler.{method}"


class RemoteError(Exception):
    """The other end sent an error."""


class StreamEndedError(RemoteError):
    """hivemind ends a stream with an error that has no text."""


class CacheFullError(RemoteError):
    """The server has no room for the session at present."""


class SessionTooLongError(RemoteError):
    @property
    def max_tokens(self) -> int:
        return int(re.findall(r"max = (\d{1,18})", str(self))[0])


# Stock Petals sends its errors only as text. This is the one place that reads it.
_ERROR_TYPES = {
    r"\Z": StreamEndedError,
    r"Could not allocate": CacheFullError,
    r"Cannot allocate KV cache for \d+ tokens, max = \d": SessionTooLongError,
}


class ProtobufStream:
    """One streaming call of hivemind's, from either end. It owns the socket, and the event loop calls it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self, message_type: Any, max_states_bytes: int) -> Any:
        try:
            marker, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            if size > (limit := max_states_bytes + MAX_HEADER_BYTES):
                raise ProtocolError(f"a message of {size} bytes is too large; the limit is {limit}")
            data = await self._reader.readexactly(size)
            if marker == P2P.MESSAGE_MARKER:
                return message_type.FromString(data)
            # protobuf gives bytes for a text that is not UTF-8.
            text = str(RPCError.FromString(data).message[:500])
            kinds = (kind for pattern, kind in _ERROR_TYPES.items() if re.match(pattern, text))
            raise next(kinds, RemoteError)(text)
        except asyncio.IncompleteReadError as error:
            raise ConnectionResetError("the stream was closed") from error
        except DecodeError as error:
            raise ProtocolError("a message is malformed") from error

    async def send(self, message: Any) -> None:
        self._write(P2P.MESSAGE_MARKER, message)
        await self._writer.drain()

    async def refuse(self, reason: str, linger_seconds: float) -> None:
        """Reads on for a while, since a peer that is cut off as it writes would never see the reason."""
        self._write(P2P.ERROR_MARKER, RPCError(message=reason))
        with contextlib.suppress(OSError):
            async with asyncio.timeout(linger_seconds):
                while await self._reader.read(2**16):
                    pass

    def finish(self, last_message: Any, linger_seconds: float) -> None:
        self._write(P2P.MESSAGE_MARKER, last_message)
        asyncio.get_running_loop().call_later(linger_seconds, self.abort)

    def abort(self) -> None:
        self._writer.transport.abort()

    def _write(self, marker: bytes, message: Any) -> None:
        if not self._writer.is_closing():
            data = message.SerializeToString()
            self._writer.write(_HEADER.pack(marker, len(data)) + data)


def encode_states(states: torch.Tensor) -> Any:
    """In their own type: Petals' servers and clients both convert what they get."""
    return runtime_pb2.Tensor(
        buffer=states.view(torch.uint8).numpy().tobytes() if states.numel() else b"",
        size=states.shape,
        dtype=str(states.dtype).removeprefix("torch."),
    )


def decode_states(message: Any, hidden_size: int, max_tokens: int) -> torch.Tensor:
    """As [batch, tokens, hidden]."""
    size = tuple(message.size)
    if len(size) != 3 or size[2] != hidden_size or message.dtype not in _FLOATS:
        raise ProtocolError(
            f"a tensor of shape {list(size[:8])} and type {message.dtype[:20]!r} "
            f"does not hold this model's states, of size {hidden_size}"
        )
    if size[0] * size[1] > max_tokens:
        raise ProtocolError(f"a step holds at most {max_tokens} tokens, not {size[0] * size[1]}")
    # By default hivemind sends bfloat16 as float32. Narrowing it here would wake the compute threads.
    if message.compression == runtime_pb2.NONE and len(message.buffer) == 4 * math.prod(size):
        message.dtype = "float32"
    return decode_tensor(message)


def decode_tensor(message: Any) -> torch.Tensor:
    if message.compression not in _COMPRESSIONS:
        raise ProtocolError("of Petals' --compression, only NONE, FLOAT16 and MEANSTD_16BIT can be read")
    message.requires_grad = False
    try:
        tensor: torch.Tensor = deserialize_torch_tensor(message)
    except Exception as error:
        raise ProtocolError(f"a tensor cannot be read: {error}") from error
    return tensor


def join_states(parts: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    """Into one contiguous tensor. In numpy, for the reason given in `finite_rows`."""
    if len({part.dtype for part in parts}) > 1:
        raise ProtocolError("the states of one step differ in type")
    joined = np.concatenate([part.view(torch.uint8).numpy() for part in parts], axis)
    return torch.from_numpy(np.ascontiguousarray(joined)).view(parts[0].dtype)

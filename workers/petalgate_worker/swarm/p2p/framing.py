"""Length-checked frames on a libp2p stream, and the hidden states inside them. See `node.proto`."""

import asyncio
import struct

import numpy as np
import torch
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from petalgate_common.async_tasks import Watchdog
from petalgate_proto.v1 import node_pb2 as pb

MAX_STEPS_IN_FLIGHT = 16
MAX_HEADER_BYTES = 2**20

_LENGTHS = struct.Struct("<II")
_DTYPES = {
    pb.DTYPE_FLOAT32: torch.float32,
    pb.DTYPE_BFLOAT16: torch.bfloat16,
    pb.DTYPE_FLOAT16: torch.float16,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# All of these bits are set in a NaN or an infinity, and in nothing else.
_EXPONENTS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


class ProtocolError(Exception):
    """The other end broke the protocol or refused us, and would do so again."""


class FrameStream:
    """Either end of a worker's stream to a node. It owns the socket, and the event loop calls it."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence_seconds: float
    ) -> None:
        self._reader = reader
        self._writer = writer
        self.watchdog = Watchdog(silence_seconds)
        # Zero until the handshake is done.
        self.max_states_bytes = 0

    async def receive(self, max_header_bytes: int = MAX_HEADER_BYTES) -> tuple[pb.Frame, bytearray]:
        header_bytes, states_bytes = _LENGTHS.unpack(await self._read(_LENGTHS.size))
        if header_bytes > max_header_bytes:
            raise ProtocolError(
                f"a header of {header_bytes} bytes is too large; the limit is {max_header_bytes}"
            )
        if states_bytes > self.max_states_bytes:
            raise ProtocolError(
                f"{states_bytes} bytes of states are too large; "
                f"the limit is {self.max_states_bytes}, from the node's --max-step-tokens"
            )
        try:
            frame = pb.Frame.FromString(bytes(await self._read(header_bytes)))
        except DecodeError as error:
            raise ProtocolError("a frame is malformed") from error
        return frame, await self._read(states_bytes)

    def send(self, frame: pb.Frame, states: torch.Tensor | None = None) -> None:
        """Never waits. A peer that leaves more unread than the steps in flight can explain is disconnected."""
        unsent = self._writer.transport.get_write_buffer_size() if not self._writer.is_closing() else None
        if unsent is None or unsent > MAX_STEPS_IN_FLIGHT * (self.max_states_bytes + MAX_HEADER_BYTES):
            self.abort()
            return
        header = frame.SerializeToString()
        body = b"" if states is None or not states.numel() else states.view(torch.uint8).numpy().tobytes()
        self._writer.write(b"".join((_LENGTHS.pack(len(header), len(body)), header, body)))

    def close(self) -> None:
        """Lets a short last frame through, and waits for nothing else."""
        if not self._writer.is_closing() and self._writer.transport.get_write_buffer_size():
            self.abort()
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            chunk = await self._reader.read(size - len(data))
            if not chunk:
                raise ConnectionResetError("the stream was closed")
            # Any bytes are a sign of life, so that a large frame on a slow network is not taken for a hang.
            self.watchdog.feed()
            data += chunk
        return data


def dtype_code(states: torch.Tensor) -> pb.Dtype.ValueType:
    return _CODES[states.dtype]


def decode_states(data: bytearray, code: pb.Dtype.ValueType, tokens: int, hidden_size: int) -> torch.Tensor:
    if code not in _DTYPES:
        raise ProtocolError(f"unknown dtype {code}")
    dtype = _DTYPES[code]
    if len(data) != tokens * hidden_size * dtype.itemsize:
        raise ProtocolError(f"{len(data)} bytes are not the states of {tokens} tokens of size {hidden_size}")
    if not tokens:
        return torch.empty(0, hidden_size, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(tokens, hidden_size)


def finite_rows(states: torch.Tensor) -> NDArray[np.bool_]:
    """Whether each token's state is finite. In numpy, because torch would wake the compute threads."""
    exponent = _EXPONENTS[states.dtype]
    bits = states.view(torch.int32 if states.dtype.itemsize == 4 else torch.int16).numpy()
    finite: NDArray[np.bool_] = (bits & exponent).max(axis=1) != exponent
    return finite

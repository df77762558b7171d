"""The kinds of value that options take, each checked where it is parsed."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from petalgate_common.chat_formats.registry import REASONING_FORMATS, TOOL_FORMATS

_UNITS = "KMGT"


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Splits `host:port` or `[ipv6]:port`."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", address)
    if match:
        port = int(match[3]) if match[3] else default_port
        if port is not None and port <= 65535:
            return match[1] or match[2], port
    raise ValueError(f"expected HOST:PORT, got {address!r}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_wildcard(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return not host


def wildcard_for(host: str) -> str:
    return "::" if ":" in host else "0.0.0.0"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def format_size(size_bytes: float) -> str:
    power = min(max((int(abs(size_bytes)).bit_length() - 1) // 10, 1), len(_UNITS))
    return f"{size_bytes / 1024**power:.1f} {_UNITS[power - 1]}iB"


def _one_of(*names: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        return name

    return AfterValidator(check)


def _parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])I?)?B?", value.strip().upper())
    if not match:
        raise ValueError(f"expected a size such as 512M or 8G, got {value!r}")
    return int(float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0))


def _parsing_pair(pattern: str, expected: str) -> BeforeValidator:
    def parse(value: object) -> object:
        if not isinstance(value, str):
            return value
        if not (match := re.fullmatch(pattern, value.strip())):
            raise ValueError(f"expected {expected}, got {value!r}")
        return int(match[1]), int(match[2])

    return BeforeValidator(parse)


def _split_commas(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in str(item).split(",")]


def _check_span(span: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= span[0] < span[1]:
        raise ValueError(f"{span[0]}:{span[1]} holds no block; A:B means blocks A to B-1")
    return span


def _check_ports(ports: tuple[int, int]) -> tuple[int, int]:
    if not 0 < ports[0] <= ports[1] <= 65535:
        raise ValueError(f"{ports[0]}-{ports[1]} holds no port")
    return ports


def _check_key(key: str) -> str:
    # The message leaves the key out, since it may be logged.
    if not re.fullmatch(r"[!-~]{1,512}", key):
        raise ValueError("a key has 1 to 512 ASCII characters, and no spaces")
    return key


def _check_database_url(url: str) -> str:
    # No message has any part of the URL, since it may hold a password.
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgresql", "postgres") or not url.isprintable():
        raise ValueError("expected a URL such as postgresql://USER:PASSWORD@HOST/NAME")
    # libpq would take the rest of such a password for the host or the database, and quote it in its errors.
    if re.search(r"[@/].*@", rest):
        raise ValueError("write @ as %40 and / as %2F in a user's name, a password or a parameter")
    return url


def _check_grpc_address(address: str) -> str:
    if not re.fullmatch(r"unix:/[^\0]+", address):
        split_address(address)
    return address


def _check_listen(address: str) -> str:
    split_address(address, default_port=0)
    return address


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"expected {expected}, got {value!r}")
        return value

    return AfterValidator(check)


_parse_span = _parsing_pair(r"([0-9]+) *: *([0-9]+)", "A:B, such as 0:15")
_parse_ports = _parsing_pair(r"([0-9]{1,5}) *[-:] *([0-9]{1,5})", "FIRST-LAST, such as 31330-31339")

# For a repeatable option, each of whose values may also be a list such as "1,4,16".
COMMA_SEPARATED = BeforeValidator(_split_commas)
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["none", "int8", "nf4"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "int8"]
GpuKernel = Literal["attention", "matmul", "experts", "norm", "gate", "recurrent", "fla", "graphs"]
ToolFormatName = Annotated[str, _one_of("auto", *TOOL_FORMATS, "built-in")]
ReasoningFormatName = Annotated[str, _one_of("auto", *REASONING_FORMATS)]
SIZE_PARSER = BeforeValidator(_parse_size)
Size = Annotated[int, SIZE_PARSER, Field(gt=0)]
SizeOrZero = Annotated[int, SIZE_PARSER, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Span = Annotated[tuple[int, int], _parse_span, AfterValidator(_check_span)]
PortRange = Annotated[tuple[int, int], _parse_ports, AfterValidator(_check_ports)]
ApiKey = Annotated[str, AfterValidator(_check_key)]
DatabaseUrl = Annotated[str, AfterValidator(_check_database_url)]
Origin = Annotated[
    str,
    AfterValidator(lambda origin: origin.lower().removesuffix("/")),
    _matching(r"\*|[a-z][a-z0-9+.-]*://[^\s/*]+", "an origin such as https://example.org, or *"),
]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
GrpcAddress = Annotated[str, AfterValidator(_check_grpc_address)]
ListenAddress = Annotated[str, AfterValidator(_check_listen)]
Device = Annotated[str, _matching(r"auto|cpu|cuda(:[0-9]+)?", "auto, cpu, cuda or cuda:N")]
DhtPrefix = Annotated[str, _matching(r"[^.\s]+", "a name without dots or spaces")]
HttpUrl = Annotated[str, _matching(r"https?://[^\s/]+(/\S*)?", "a URL such as http://127.0.0.1:8000")]
Multiaddr = Annotated[
    str, _matching(r"(/[^/\s]+){2,}/p2p/\w+", "a node's address, such as /ip4/10.0.0.1/tcp/31337/p2p/Qm...")
]

"""Whether ports can be reached from here, and if not, why in plain words."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Mapping

from petalgate_common.cluster.messages import PROBE_SECONDS, Endpoint


async def probe_endpoints(endpoints: Mapping[str, Endpoint]) -> dict[str, str]:
    """By name, why each endpoint that accepts no TCP connection failed."""

    async def attempt(host: str, port: int) -> str:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                _, writer = await asyncio.open_connection(host, port)
        except (OSError, UnicodeError) as error:
            return describe_connection_error(error)
        writer.close()
        return ""

    causes = await asyncio.gather(*(attempt(*endpoint) for endpoint in endpoints.values()))
    return {name: cause for name, cause in zip(endpoints, causes, strict=True) if cause}


def describe_connection_error(error: BaseException) -> str:
    # httpx wraps the socket's own error twice.
    while not isinstance(error, OSError | UnicodeError) and (cause := error.__cause__ or error.__context__):
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); give its CA's file as --tls-ca"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check whether the URL should start with http://"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the name does not resolve"
    if isinstance(error, TimeoutError):
        return "no answer, as when a firewall drops the packets"
    number = getattr(error, "errno", None)
    if number == errno.ECONNREFUSED:
        return "connection refused, so nothing listens there or a firewall rejects it"
    return os.strerror(number).lower() if number else str(error) or type(error).__name__

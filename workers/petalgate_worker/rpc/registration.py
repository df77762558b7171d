"""Tells a gateway where this worker is, again and again, so that either may restart."""

import asyncio
import json
import logging
import urllib.error
import urllib.request

_log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
_TIMEOUT_SECONDS = 5


async def stay_registered(gateway_url: str, address: str) -> None:
    request = urllib.request.Request(
        gateway_url.rstrip("/").removesuffix("/v1") + "/admin/workers",
        data=json.dumps({"address": address}).encode(),
        headers={"Content-Type": "application/json"},
    )
    reported = None
    while True:
        problem = await asyncio.to_thread(_post, request)
        if problem != reported:
            reported = problem
            if problem:
                _log.warning("cannot register with %s, and will keep trying: %s", gateway_url, problem)
            else:
                _log.info("registered with %s", gateway_url)
        await asyncio.sleep(_PERIOD_SECONDS)


def _post(request: urllib.request.Request) -> str:
    """What went wrong, or nothing. Proxy variables are for the internet, not for the cluster."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        with error:
            return f"{error.code} {error.read(500)!r}"
    except Exception as error:
        return str(error)
    return ""

"""Tells a gateway where this worker is, again and again, so that either may restart."""

import asyncio
import json
import logging
import urllib.error

from petalgate_proto import member
from petalgate_proto.settings import WorkerSettings
from petalgate_proto.values import join_address, split_address

_log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2


async def stay_registered(settings: WorkerSettings, gateway_url: str, address: str) -> None:
    if settings.announce and not address.startswith("unix:"):
        # A port in --announce is the swarm's.
        address = join_address(split_address(settings.announce, default_port=0)[0], split_address(address)[1])
    body, secret = json.dumps({"address": address}).encode(), settings.cluster_secret()

    def post() -> str:
        """What went wrong, or nothing."""
        try:
            member.call(
                gateway_url,
                "POST",
                "/admin/workers",
                body,
                secret,
                settings.tls_ca,
                api_key=settings.gateway_key,
            ).close()
        except urllib.error.HTTPError as error:
            with error:
                # Without the request's id, which would make every refusal a new one.
                reason = error.read(500).partition(b',"request_id"')[0]
            return f"{error.code} {reason.decode(errors='replace')}"
        except Exception as error:
            return str(error)
        return ""

    reported = None
    while True:
        problem = await asyncio.to_thread(post)
        if problem != reported:
            reported = problem
            if problem:
                _log.warning("cannot register with %s, and will keep trying: %s", gateway_url, problem)
            else:
                _log.info("registered with %s", gateway_url)
        await asyncio.sleep(_PERIOD_SECONDS)

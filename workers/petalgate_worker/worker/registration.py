"""Registers this worker with a gateway every few seconds, so that either of them may restart."""

import asyncio
import json
import logging

from petalgate_common.cluster.signed_http import ConnectionFailedError, RefusedError, signed_request
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.config.values import join_address, split_address

_log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2


async def stay_registered(settings: WorkerSettings, gateway_url: str, address: str) -> None:
    if settings.announce and not address.startswith("unix:"):
        # A port in --announce is the swarm's.
        address = join_address(split_address(settings.announce, default_port=0)[0], split_address(address)[1])
    body, secret = json.dumps({"address": address}).encode(), settings.cluster_secret()
    key, ca = settings.gateway_key, settings.tls_ca

    def register() -> str:
        """Returns what went wrong, or an empty string."""
        try:
            with signed_request(gateway_url, "POST", "/admin/workers", body, secret, api_key=key, ca_file=ca):
                return ""
        except RefusedError as error:
            return f"{error.status} {error}"
        except ConnectionFailedError as error:
            return str(error)

    reported = None
    while True:
        problem = await asyncio.to_thread(register)
        if problem and problem != reported:
            _log.warning("cannot register with %s, and will keep trying: %s", gateway_url, problem)
        elif problem != reported:
            _log.info("registered with %s", gateway_url)
        reported = problem
        await asyncio.sleep(_PERIOD_SECONDS)

"""The rule that a gateway without a key stays on loopback."""

import asyncio

from petalgate.access.keys import Keys
from petalgate.database import fatal_storage_errors
from petalgate_proto.process import StartupError
from petalgate_proto.settings import GatewayOptions
from petalgate_proto.tls import check_files
from petalgate_proto.values import is_loopback


def check_exposure(settings: GatewayOptions) -> bool:
    """Raises if the gateway must not or cannot listen. Else, whether it has keys."""
    if settings.tls_key and not settings.tls_cert:
        raise StartupError("--tls-key needs --tls-cert")
    check_files(settings.tls_cert, settings.tls_key, None, "--tls")
    with fatal_storage_errors():
        keyed = asyncio.run(Keys(settings.data_dir).exist()) or bool(settings.api_key)
    if not (keyed or settings.no_auth or is_loopback(settings.host)):
        raise StartupError(
            f"with no key, anyone who reaches {settings.host or 'this machine'} could use the model; run "
            "`petalgate keys create NAME --admin` first, or give --api-key, or --no-auth if that is meant"
        )
    return keyed

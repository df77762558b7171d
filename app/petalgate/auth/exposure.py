"""The rule that a gateway without a key stays on loopback."""

import asyncio

from petalgate.storage.database import fatal_storage_errors
from petalgate.storage.keys import KeyStore
from petalgate_common.config.settings import GatewayOptions
from petalgate_common.config.values import is_loopback
from petalgate_common.errors import StartupError
from petalgate_common.security.tls import check_pem_files


def check_exposure(settings: GatewayOptions) -> bool:
    """Returns whether the gateway has keys. Raises if it must not or cannot listen."""
    if settings.tls_key and not settings.tls_cert:
        raise StartupError("--tls-key needs --tls-cert")
    check_pem_files(settings.tls_cert, settings.tls_key, None, "--tls")
    with fatal_storage_errors():
        has_keys = asyncio.run(KeyStore(settings.data_dir, settings.database).exist()) or bool(
            settings.api_key
        )
    if not (has_keys or settings.no_auth or is_loopback(settings.host)):
        raise StartupError(
            f"with no key, anyone who reaches {settings.host or 'this machine'} could use the model; run "
            "`petalgate keys create NAME --admin` first, or give --api-key, or --no-auth if that is meant"
        )
    return has_keys

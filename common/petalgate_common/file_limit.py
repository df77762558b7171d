"""The limit on open files, which is often below the number of streams in a load."""

import contextlib
import resource


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit but refuses more than this.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, 10240 if hard == resource.RLIM_INFINITY else hard), hard)
        )

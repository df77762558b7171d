"""What a supervisor and its fork server say to each other, over a socket that is the server's standard input.

The server sends `READY` after its imports. It answers each `ForkRequest`, which comes with the descriptors of
the new process's standard input, output and error, with that process's id in decimal.
"""

from petalgate_common.config.settings import Settings

# No shorter than the name of any role that is forked, since that name is written over it for `ps`.
FORK_SERVER_ROLE = "forkserver"
READY = b"ready"
# Linux's limit on one environment variable, in which the settings would otherwise travel.
MAX_REQUEST_BYTES = 128 * 2**10


class ForkServerSettings(Settings):
    modules: tuple[str, ...]
    log_level: str
    log_format: str


class ForkRequest(Settings):
    role: str
    # Added to the server's environment, which is the supervisor's.
    variables: dict[str, str]
    # Otherwise it gets a new process group in the supervisor's session.
    new_session: bool

"""The gateway, which speaks the OpenAI API, and the `petalgate` command."""

import petalgate_common._compat  # noqa: F401

"""What the gateway, workers and nodes all need: settings, errors, logs, secrets and the model store."""

import petalgate_common._compat  # noqa: F401

"""The imports of the template that stock Petals' processes are forked from. Runs in `.venv-stock`."""

import importlib

import tqdm

from benchmarks.stock.run import restore_hivemind_names

# The first import of this transformers on a machine shows a progress bar, which would start a thread.
tqdm.tqdm.monitor_interval = 0
restore_hivemind_names()
importlib.import_module("petals.server.server")

"""The version of Petalgate that this process runs."""

from importlib import metadata

# Read at import, since an upgrade replaces the files under a running process.
try:
    VERSION = metadata.version("petalgate")
except metadata.PackageNotFoundError:
    # A checkout that runs through PYTHONPATH alone.
    VERSION = ""

"""Keeps programs that were written against an earlier release working.

`old_names.toml` lists each name that has changed, `table` reads it, `importer` serves the old modules, and
`aliases` adds old members and arguments to today's classes and functions. Importing this package installs the
importer, and each of Petalgate's top-level packages imports it.
"""

import sys

from petalgate_common._compat.importer import OldNameFinder

sys.meta_path.insert(0, OldNameFinder())

"""Starts stepscope's hook, then steps aside for the `sitecustomize` that it shadows.

Every interpreter of the job runs this file, so it keeps to syntax that all of them read.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))

try:
    # A run inside a run has two copies of this file on its path.
    if sys.version_info >= (3, 8) and "_stepscope" not in sys.modules:
        __import__("_stepscope").watch_imports()
except Exception:
    pass

if sys.version_info >= (3,):  # noqa: UP036
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    sys.path_importer_cache.pop(_folder, None)
    # Where there is no other, this raises the ImportError that `site` expects of a missing one.
    del sys.modules[__name__]
    __import__("sitecustomize")

"""Gives Numba a cache folder where the home folder has none. Without any, `cache=True` fails at import."""

import atexit
import os
import shutil
import tempfile

from marl.files import cache_folder


def install() -> None:
    """Sets NUMBA_CACHE_DIR to a temporary folder, unless it is set or the user's cache can be written."""
    nearest = next(each for each in cache_folder().absolute().parents if os.path.exists(each))
    if os.environ.get("NUMBA_CACHE_DIR") or (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return
    import numba

    # A new, private folder, since the cache holds code. Child processes inherit it.
    numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="marl-numba-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)

"""Run by each Python process that the tests start. Collecting garbage is a third of RLlib's import."""

import atexit
import gc
import os
import sys

gc.set_threshold(200_000)
atexit.register(gc.freeze)

if os.environ.get("PRETEND_GPU") and any("default_worker" in word for word in sys.orig_argv):
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    import pretend_gpu

    pretend_gpu.install()

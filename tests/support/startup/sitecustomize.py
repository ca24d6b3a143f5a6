"""Run by each Python process that the tests start. Collecting garbage is a third of RLlib's import."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

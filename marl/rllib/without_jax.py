"""Keeps RLlib from importing JAX merely because it is installed, which slows the start of every process.

This is imported in the middle of RLlib's own import.
"""

import sys


def install() -> None:
    """Has RLlib find JAX only if it insists, or if the program has imported JAX itself."""
    framework = sys.modules["ray.rllib.utils.framework"]
    original = framework.try_import_jax

    def try_import_jax(error: bool = False) -> object:
        return original(error) if error or "jax" in sys.modules else (None, None)

    framework.try_import_jax = try_import_jax  # type: ignore[attr-defined]

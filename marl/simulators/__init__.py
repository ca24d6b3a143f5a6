"""Starts and stops simulator programs, and talks to them over UnrealCV."""

from marl.simulators.client import UnrealCVClient
from marl.simulators.images import decode_image
from marl.simulators.process import Simulator

__all__ = ["Simulator", "UnrealCVClient", "decode_image"]

"""The player's pawn, which carries camera 0. Centimetres."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Numba is slow to load, and the port must open first
    from marl.binaries.crowd_sim.render import Camera

PAWNS = ("flying", "walking")
EYE_HEIGHT = 64.0  # of a walking pawn, above its middle
HALF_HEIGHT = 88.0
GRAVITY = 980.0


class Pawn:
    """A `flying` pawn's camera is at its position. A `walking` pawn's is higher, and the pawn falls."""

    NAME = "Pawn"

    def __init__(self, kind: str, eyes: "Camera") -> None:
        self.eyes, self._walks = eyes, kind == "walking"
        self.move_to(eyes.location)

    def move_to(self, location: tuple[float, ...]) -> None:
        """Moves the pawn's centre to `location`, and stops any fall."""
        self._fall_speed = 0.0
        self._put(*location)

    def step(self, seconds: float) -> None:
        """Lets gravity act."""
        if self._walks:
            x, y, z = self.location
            self._fall_speed += GRAVITY * seconds
            self._put(x, y, max(z - self._fall_speed * seconds, HALF_HEIGHT))

    def _put(self, x: float, y: float, z: float) -> None:
        self.location = x, y, z
        self.eyes.location = x, y, (z + EYE_HEIGHT if self._walks else z)
        self.eyes.view = None

"""The `foresight` observation: predicted occlusion of the target from each bearing, and the target's pose.

It uses only the team's estimates. Bearings are measured around the target, starting from the camera's own.
"""

import numpy as np
from numba import njit

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import Belief

HORIZONS = np.array([1.0, 4.0])  # steps ahead
BEARINGS = 16
NEIGHBOURS = 4
BODY_RADIUS = 20.0
PEOPLE_RINGS, PILLAR_RINGS = (75.0, 160.0), (130.0, 260.0)  # where near and far obstacles fade out, in cm


def foresight(belief: Belief, teammates: np.ndarray, options: Options) -> np.ndarray:
    """The features `[E, C, F]`. `teammates` `[E, C, C - 1]` gives their order in the observation."""
    places, velocities = _complex(belief.places), _complex(belief.velocities)
    eyes = _complex(belief.positions) - (places + velocities)[:, :1]
    distance = abs(eyes) + 1e-3
    to_own = (eyes / distance).conj()[..., None]  # rotates the camera's bearing to 0
    others, drifts, seen = (
        places[:, 1:] - places[:, :1],
        velocities[:, 1:] - velocities[:, :1],
        belief.visible,
    )

    ahead = others[:, None] + HORIZONS[:, None] * drifts[:, None]
    maps = [_blocked(ahead, BODY_RADIUS * seen[:, 1:], to_own[..., 0], *PEOPLE_RINGS)]
    if options.pillars:
        pillars = np.array(options.pillars)
        ahead = _complex(pillars) - (places[:, :1] + HORIZONS * velocities[:, :1])[..., None]
        maps.append(_blocked(ahead, np.tile(pillars[:, 2], (len(eyes), 1)), to_own[..., 0], *PILLAR_RINGS))
    blocked, height = np.concatenate(maps, 2), belief.positions[..., 2]
    own = np.concatenate([np.stack([distance, np.arctan2(height - 100, distance)], -1), blocked[..., 0]], -1)

    nearest = np.where(seen[:, 1:], abs(others + 2 * drifts), np.inf).argsort(-1)[:, :NEIGHBOURS]
    neighbours = np.zeros((len(eyes), 2, NEIGHBOURS), complex)
    for row, each in enumerate((others, drifts)):
        neighbours[:, row, : nearest.shape[1]] = np.take_along_axis(each * seen[:, 1:], nearest, 1)
    level = [neighbours.reshape(len(eyes), -1), _complex(belief.joints) - places[:, :1], velocities[:, :1]]
    turned = np.concatenate(level, -1)[:, None] * to_own
    heights = np.broadcast_to(belief.joints[:, None, :, 2], (*eyes.shape, belief.joints.shape[1]))
    theirs = own[np.arange(len(eyes))[:, None, None], teammates]
    parts = [own[..., :2], theirs, turned.real, turned.imag, heights, blocked]
    return np.concatenate([part.reshape(*eyes.shape, -1) for part in parts], -1, dtype=np.float32)


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]


@njit(cache=True, fastmath=True, error_model="numpy")
def _blocked(
    places: np.ndarray, radii: np.ndarray, to_own: np.ndarray, near: float, far: float
) -> np.ndarray:
    """How much near and far obstacles block each bearing at each of H horizons, `[E, C, 2H, BEARINGS]`.

    `places` `[E, H, K]` are relative to the target. Obstacles whose radius `[E, K]` is 0 are ignored.
    """
    (envs, horizons, count), cameras = places.shape, to_own.shape[1]
    found = np.zeros((envs, cameras, 2 * horizons, BEARINGS), np.float32)
    angles = np.arange(BEARINGS) * 2 * np.pi / BEARINGS
    cos, sin, one = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), np.float32(1)
    for env in range(envs):
        for horizon in range(horizons):
            for obstacle in range(count):
                place, radius = places[env, horizon, obstacle], radii[env, obstacle]
                distance = np.sqrt(place.real**2 + place.imag**2) + 1e-3
                if radius == 0 or distance > 1.4 * far:
                    continue
                inner = np.float32(1 / (1 + (distance / near) ** 4))
                outer = np.float32(1 / (1 + (distance / far) ** 6) - inner)
                sharpness = np.float32((max(distance, 45.0) / (radius + BODY_RADIUS)) ** 2)
                for camera in range(cameras):
                    seen = place * to_own[env, camera]
                    x, y = np.float32(seen.real / distance), np.float32(seen.imag / distance)
                    for bearing in range(BEARINGS):
                        off = one + sharpness * (one - x * cos[bearing] - y * sin[bearing])
                        share = one / (off * off * off)
                        found[env, camera, 2 * horizon, bearing] += inner * share
                        found[env, camera, 2 * horizon + 1, bearing] += outer * share
    return found

"""Ray-casts people, made of capsules, over a tiled floor, with any pillars and ceiling."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numba import njit

from marl.binaries.crowd_sim.crowd import MAX_PEOPLE, Crowd
from marl.simulators.geometry import camera_axes, focal_length

SHIRT, TROUSERS, HEAD, RIGHT, LEFT = range(5)
# Each bone is two joints, a radius and a material. Forearms and shins are orange on the right and blue on the
# left, since at a few pixels wide nothing else tells the sides apart.
BONES = np.array([
    (0, 0, 11.0, HEAD), (0, 1, 5.0, HEAD), (2, 8, 6.5, SHIRT), (1, 5, 10.5, SHIRT), (1, 11, 10.5, SHIRT),
    (2, 3, 5.0, SHIRT), (3, 4, 4.5, RIGHT), (5, 6, 8.0, TROUSERS), (6, 7, 6.0, RIGHT),
    (8, 9, 5.0, SHIRT), (9, 10, 4.5, LEFT), (11, 12, 8.0, TROUSERS), (12, 13, 6.0, LEFT),
])  # fmt: skip
SKY_DEPTH = 65504.0  # as Unreal reports it
NEAR = 5.0
OPAQUE = 0xFF000000


@dataclass
class Camera:
    """A camera's pose and lens, and its cached view."""

    location: tuple[float, ...] = (-600.0, 0.0, 250.0)
    rotation: tuple[float, ...] = (-15.0, 0.0, 0.0)  # pitch, yaw, roll
    fov: float = 90.0
    size: tuple[int, ...] = (320, 240)
    view: "View | None" = field(default=None, repr=False)  # until the camera or the crowd moves


class View(NamedTuple):
    """The three images of one camera."""

    lit: np.ndarray  # uint32 [H, W], bytes in BGRA order
    object_mask: np.ndarray  # uint32 [H, W], bytes in BGRA order
    depth: np.ndarray  # float32 [H, W], along the camera's axis


def mask_color(person: int) -> tuple[int, int, int]:
    """A person's RGB in the object mask. No one is black, which is the background."""
    return 255 - 6 * person, (40 + 97 * person) % 256, (80 + 151 * person) % 256


_MASK_PIXELS = np.array(
    [OPAQUE | r << 16 | g << 8 | b for r, g, b in map(mask_color, range(MAX_PEOPLE))], np.uint32
)


def render(crowd: Crowd, camera: Camera) -> View:
    """What `camera` sees of the crowd and its ground."""
    width, height = camera.size
    shape = (height, width)
    view = View(np.empty(shape, np.uint32), np.full(shape, OPAQUE, np.uint32), np.empty(shape, np.float32))
    origin, axes = np.array(camera.location), camera_axes(*camera.rotation)
    focal = focal_length(camera.fov, width)
    _draw_floor(origin, axes, focal, view.lit, view.depth)
    if len(crowd.pillars) or crowd.ground.ceiling < math.inf:
        ceiling = min(crowd.ground.ceiling, SKY_DEPTH)
        _draw_hall(origin, axes, focal, ceiling, crowd.pillars, view.lit, view.depth)
    _draw_people((crowd.joints - origin) @ axes.T, crowd.clothes, _MASK_PIXELS, axes, focal, *view)
    return view


@njit(cache=True, fastmath=True, error_model="numpy")
def _draw_floor(
    origin: np.ndarray, axes: np.ndarray, focal: float, lit: np.ndarray, depth: np.ndarray
) -> None:
    height, width = lit.shape
    x0, y0, z0 = origin[0], origin[1], origin[2]
    right_x, right_y, right_z = axes[1, 0] / focal, axes[1, 1] / focal, axes[1, 2] / focal
    for row in range(height):
        up = (height / 2 - row - 0.5) / focal
        dx, dy, dz = axes[0, 0] + up * axes[2, 0], axes[0, 1] + up * axes[2, 1], axes[0, 2] + up * axes[2, 2]
        for column in range(width):
            u = column + 0.5 - width / 2
            t = -z0 / min(dz + u * right_z, -1e-9)
            t = min(t, SKY_DEPTH) if t > 0 else SKY_DEPTH
            x, y = x0 + t * (dx + u * right_x), y0 + t * (dy + u * right_y)
            tile = np.int32(np.floor(x / 100) + np.floor(y / 100)) & 1
            floor = (0xFF969692 if tile else 0xFFA9A9A4) if max(abs(x), abs(y)) < 700 else 0xFF7F9470
            lit[row, column] = floor if t < SKY_DEPTH else 0xFFBCD6EE
            depth[row, column] = t


@njit(cache=True, fastmath=True, error_model="numpy")
def _draw_hall(
    origin: np.ndarray,
    axes: np.ndarray,
    focal: float,
    ceiling: float,
    pillars: np.ndarray,
    lit: np.ndarray,
    depth: np.ndarray,
) -> None:
    height, width = lit.shape
    for row in range(height):
        for column in range(width):
            u, v = (column + 0.5 - width / 2) / focal, (height / 2 - row - 0.5) / focal
            dx = axes[0, 0] + u * axes[1, 0] + v * axes[2, 0]
            dy = axes[0, 1] + u * axes[1, 1] + v * axes[2, 1]
            t = (ceiling - origin[2]) / max(axes[0, 2] + u * axes[1, 2] + v * axes[2, 2], 1e-9)
            if 0 < t < depth[row, column]:
                lit[row, column], depth[row, column] = 0xFFC4CCD4, t
            square = dx * dx + dy * dy + 1e-12
            for pillar in range(len(pillars)):
                x, y = pillars[pillar, 0] - origin[0], pillars[pillar, 1] - origin[1]
                radius = pillars[pillar, 2]
                along = x * dx + y * dy
                discriminant = along**2 - square * (x * x + y * y - radius**2)
                t = (along - math.sqrt(discriminant)) / square if discriminant > 0 else -1.0
                if 0 < t < depth[row, column]:
                    grey = int(150 + 30 * (0.6 * (t * dx - x) + 0.8 * (t * dy - y)) / radius)
                    lit[row, column], depth[row, column] = OPAQUE | grey * 0x010101, t


@njit(cache=True, fastmath=True, error_model="numpy")
def _draw_people(
    joints: np.ndarray,  # [people, joints, 3] in the camera's frame: forward, right, up
    clothes: np.ndarray,
    mask_pixels: np.ndarray,
    axes: np.ndarray,
    focal: float,
    lit: np.ndarray,
    mask: np.ndarray,
    depth: np.ndarray,
) -> None:
    height, width = lit.shape
    sun = 0.36 * axes[:, 0] + 0.48 * axes[:, 1] + 0.8 * axes[:, 2]
    for person, body in enumerate(joints):
        facing = np.cross(body[2] - body[8], body[1] - (body[5] + body[11]) / 2)
        for bone in BONES:
            a, b, radius, material = body[int(bone[0])], body[int(bone[1])], bone[2], int(bone[3])
            if max(a[0], b[0]) + radius < NEAR:
                continue
            left, right = _extent(a[0], a[1], b[0], b[1], radius, focal, width)
            top, bottom = _extent(a[0], -a[2], b[0], -b[2], radius, focal, height)
            start, axis = (a[0], a[1], a[2]), (b[0] - a[0], b[1] - a[1], b[2] - a[2])
            for row in range(top, bottom):
                for column in range(left, right):
                    y, z = (column + 0.5 - width / 2) / focal, (height / 2 - row - 0.5) / focal
                    t, nx, ny, nz = _hit_capsule(y, z, start, axis, radius)
                    if not NEAR < t < depth[row, column]:
                        continue
                    if material == HEAD:
                        face = nx * facing[0] + ny * facing[1] + nz * facing[2] > 0
                        red, green, blue = (236.0, 192.0, 160.0) if face else (70.0, 48.0, 34.0)
                    elif material == RIGHT:
                        red, green, blue = 245.0, 125.0, 60.0
                    elif material == LEFT:
                        red, green, blue = 60.0, 150.0, 245.0
                    else:
                        cloth = clothes[person, material]
                        red, green, blue = cloth[0], cloth[1], cloth[2]
                    light = 0.7 + 0.3 * (nx * sun[0] + ny * sun[1] + nz * sun[2])
                    pixel = int(red * light) << 16 | int(green * light) << 8 | int(blue * light)
                    lit[row, column] = OPAQUE | pixel
                    mask[row, column] = mask_pixels[person]
                    depth[row, column] = t


@njit(cache=True, inline="always")
def _extent(
    ax: float, a: float, bx: float, b: float, radius: float, focal: float, size: int
) -> tuple[int, int]:
    """The pixels along one image axis that a capsule can cover."""
    low, high = np.inf, -np.inf
    for x, offset in ((ax, a), (bx, b)):
        for distance in (max(x - radius, 1e-3), max(x + radius, 1e-3)):
            low, high = min(low, (offset - radius) / distance), max(high, (offset + radius) / distance)
    first, last = size / 2 + focal * low, size / 2 + focal * high + 1
    return int(min(max(first, 0), size)), int(min(max(last, 0), size))


@njit(cache=True, inline="always")
def _hit_capsule(
    y: float, z: float, start: tuple[float, float, float], axis: tuple[float, float, float], radius: float
) -> tuple[float, float, float, float]:
    """The depth and normal where the ray (1, y, z) meets a capsule; depth -1 for a miss."""
    ray_ray = 1 + y * y + z * z
    axis_axis = axis[0] ** 2 + axis[1] ** 2 + axis[2] ** 2
    ray_axis = axis[0] + y * axis[1] + z * axis[2]
    along = 0.0
    quadratic = axis_axis * ray_ray - ray_axis**2
    if quadratic > 1e-9:
        # Intersect the infinite cylinder first, to find which sphere along the axis the ray meets.
        start_axis = start[0] * axis[0] + start[1] * axis[1] + start[2] * axis[2]
        linear = axis_axis * (start[0] + y * start[1] + z * start[2]) - start_axis * ray_axis
        constant = axis_axis * (start[0] ** 2 + start[1] ** 2 + start[2] ** 2 - radius**2) - start_axis**2
        discriminant = linear**2 - quadratic * constant
        if discriminant < 0:
            return -1.0, 0.0, 0.0, 0.0
        t = (linear - math.sqrt(discriminant)) / quadratic
        along = min(max((t * ray_axis - start_axis) / axis_axis, 0.0), 1.0)
    cx, cy, cz = start[0] + along * axis[0], start[1] + along * axis[1], start[2] + along * axis[2]
    linear = cx + y * cy + z * cz
    discriminant = linear**2 - ray_ray * (cx**2 + cy**2 + cz**2 - radius**2)
    if discriminant < 0:
        return -1.0, 0.0, 0.0, 0.0
    t = (linear - math.sqrt(discriminant)) / ray_ray
    return t, (t - cx) / radius, (t * y - cy) / radius, (t * z - cz) / radius

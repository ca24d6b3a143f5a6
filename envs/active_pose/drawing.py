"""Renders one env: each camera's view, a top-down map, the error over time, and a close-up."""

from collections.abc import Sequence

import cv2
import numpy as np

from marl.envs.active_pose import flight, skeleton
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import MIN_CONFIDENCE, Belief
from marl.envs.active_pose.vision.crops import cut_crop
from marl.envs.active_pose.vision.triangulation import in_view, project

WIDTH, HEIGHT, COLUMNS = 320, 240, 3  # of tiles
PAPER, INK, FAINT, WHITE = (246, 246, 242), (40, 40, 40), (170, 170, 170), (255, 255, 255)
TARGET, SIDES = (220, 40, 40), {1: (255, 60, 200), -1: (0, 230, 90), 0: (255, 230, 0)}
CAMERAS = [(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (86, 180, 233)]
Color = tuple[int, ...]


def picture(
    belief: Belief,
    index: int,
    frames: list[np.ndarray],
    joints: np.ndarray,
    people: np.ndarray,
    errors: Sequence[float],
    options: Options,
) -> np.ndarray:
    """One RGB image. `joints` and `people` are the ground truth; `errors` are recent errors, in mm."""
    frames = frames or [np.full((*options.resolution[::-1], 4), 150, np.uint8)] * options.cameras
    viewed = in_view(joints[None], belief.positions[[index]], flight.view_axes(belief.angles[[index]]))
    truth = project(viewed, options)[0]
    found, sure = belief.keypoints[index, ..., :2], belief.confidence[index] > MIN_CONFIDENCE
    tiles = [_view(id, frame, found[id], sure[id], options) for id, frame in enumerate(frames)]
    best = int(belief.boxes[index, :, 0, 4].argmax())
    tiles += [
        _map(belief.positions[index], belief.angles[index], people, options),
        _curve(errors),
        _close_up(best, frames[best], belief.boxes[index, best, 0], found[best], truth[best], options),
    ]
    tiles += [_blank()] * (-len(tiles) % COLUMNS)
    return np.vstack([np.hstack(tiles[start : start + COLUMNS]) for start in range(0, len(tiles), COLUMNS)])


def _view(id: int, frame: np.ndarray, found: np.ndarray, sure: np.ndarray, options: Options) -> np.ndarray:
    resized = cv2.resize(frame, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)
    tile = cv2.cvtColor(resized, cv2.COLOR_BGRA2RGB)
    _figure(tile, found * [WIDTH, HEIGHT] / options.resolution, sure, options)
    cv2.rectangle(tile, (0, 0), (WIDTH - 1, HEIGHT - 1), CAMERAS[id], 3)
    _write(tile, f"camera {id}")
    return tile


def _close_up(
    camera: int, frame: np.ndarray, box: np.ndarray, found: np.ndarray, truth: np.ndarray, options: Options
) -> np.ndarray:
    """The target's crop, with lines from predicted to true joints. Long lines reveal a wrong joint order."""
    if not box[4]:
        _write(tile := _blank(), "No camera sees the target.")
        return tile
    crop, (left, top, side) = cut_crop(frame, box, (WIDTH, HEIGHT), 1.35)
    tile, off = cv2.cvtColor(crop, cv2.COLOR_BGRA2RGB), np.linalg.norm(found - truth, axis=-1)
    found, truth = ((each - (left, top)) * HEIGHT / side for each in (found, truth))
    _figure(tile, found, np.ones(len(found), bool), options)
    for point, true in zip(found, truth, strict=True):
        cv2.line(tile, _pixel(point), _pixel(true), WHITE, 1, cv2.LINE_AA)
        cv2.circle(tile, _pixel(true), 4, WHITE, 1, cv2.LINE_AA)
    _write(tile, f"camera {camera}: {np.median(off):.1f} px from the truth (rings)")
    _write(tile, "left", (8, HEIGHT - 10), SIDES[-1])
    _write(tile, "right", (44, HEIGHT - 10), SIDES[1])
    return tile


def _figure(tile: np.ndarray, points: np.ndarray, sure: np.ndarray, options: Options) -> None:
    sides = skeleton.sides(options.joints).astype(int)
    for a, b in skeleton.bones(options.joints):
        if sure[a] and sure[b]:
            color = SIDES[sides[a] if sides[a] == sides[b] else 0]
            cv2.line(tile, _pixel(points[a]), _pixel(points[b]), color, 1, cv2.LINE_AA)
    for point, side in zip(points[sure], sides[sure], strict=True):
        cv2.circle(tile, _pixel(point), 2, SIDES[side], -1, cv2.LINE_AA)


def _map(positions: np.ndarray, angles: np.ndarray, people: np.ndarray, options: Options) -> np.ndarray:
    tile, scale = _blank(), (HEIGHT / 2 - 3) / options.reach

    def at(place: Sequence[float] | np.ndarray) -> tuple[int, int]:
        return _pixel(np.array([WIDTH / 2 + scale * place[1], HEIGHT / 2 - scale * place[0]]))

    cv2.circle(tile, at((0, 0)), round(scale * options.reach), FAINT, 1, cv2.LINE_AA)
    for pillar in options.pillars:
        cv2.circle(tile, at(pillar), round(scale * pillar[2]), INK, -1, cv2.LINE_AA)
    for person, place in enumerate(people):
        cv2.circle(tile, at(place), 4, FAINT if person else TARGET, -1, cv2.LINE_AA)
    for color, place, (_, yaw) in zip(CAMERAS, positions, angles, strict=False):
        for edge in np.radians([yaw - options.fov / 2, yaw + options.fov / 2]):
            end = place[:2] + 90 * np.array([np.cos(edge), np.sin(edge)])
            cv2.line(tile, at(place), at(end), color, 1, cv2.LINE_AA)
        cv2.circle(tile, at(place), 3, color, -1, cv2.LINE_AA)
    _write(tile, "from above")
    return tile


def _curve(errors: Sequence[float]) -> np.ndarray:
    tile, top = _blank(), 50 * np.ceil(max([*errors, 1]) / 50)
    for share in (0, 0.5, 1):
        row = round(HEIGHT - 15 - share * (HEIGHT - 55))
        cv2.line(tile, (40, row), (WIDTH - 10, row), FAINT, 1)
        _write(tile, f"{share * top:.0f}", (8, row + 4))
    if errors:
        steps = 40 + np.arange(len(errors)) * (WIDTH - 50) / max(len(errors), 100)
        points = np.stack([steps, HEIGHT - 15 - np.divide(errors, top) * (HEIGHT - 55)], -1)
        cv2.polylines(tile, [points.round().astype(np.int32)], False, TARGET, 1, cv2.LINE_AA)
    title = f"3D error: {errors[-1]:.0f} mm, mean {np.mean(errors):.1f}" if errors else "3D error, mm"
    _write(tile, title)
    return tile


def _blank() -> np.ndarray:
    return np.full((HEIGHT, WIDTH, 3), PAPER, np.uint8)


def _write(tile: np.ndarray, text: str, place: tuple[int, int] = (8, 18), color: Color = INK) -> None:
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.42, 1)
    corners = (place[0] - 2, place[1] + 4), (place[0] + width + 2, place[1] - height - 2)
    cv2.rectangle(tile, *corners, PAPER if color == INK else INK, -1)
    cv2.putText(tile, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.42, color, 1, cv2.LINE_AA)


def _pixel(point: np.ndarray) -> tuple[int, int]:
    x, y = np.nan_to_num(point).clip(-10_000, 10_000).round().tolist()
    return int(x), int(y)

"""Tracks identities among a detector's boxes, across cameras and over time. Lengths are in cm."""

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import BODY_CENTRE, FASTEST, locate_people
from marl.envs.active_pose.vision.triangulation import in_view, project, rays

# A body's outline relative to its floor position, used to predict its box.
OUTLINE = np.array([[0, 0, 175], [0, 0, 0], [22, 0, 120], [-22, 0, 120], [0, 22, 120], [0, -22, 120]])
EDGE_SPREAD = np.array([22.0, 16.0, 22.0, 50.0])  # of a box's edges: legs are often hidden
COLOR_SPREAD = 25.0  # of a channel of the clothes' mean colour
GATE = 7.0  # the highest cost of a match
PATIENCE = 3  # steps for which an unseen bystander's track is kept
SAME_PLACE = 30.0


class Tracker:
    """One env's tracks, the target's first. Each has a floor position, a velocity and clothing colours."""

    def __init__(self, options: Options, target: np.ndarray) -> None:
        self._options, count = options, options.people
        self._places, self._velocities = np.tile([0, 0, BODY_CENTRE], (count, 1)), np.zeros((count, 3))
        self._places[0, :2] = target[:2]
        self._colors = np.full((count, 6), np.nan)
        self._unseen = np.where(np.arange(count) == 0, 0, PATIENCE + 1)  # steps since each was last seen

    def __call__(
        self, frames: list[np.ndarray], found: list[np.ndarray], positions: np.ndarray, angles: np.ndarray
    ) -> np.ndarray:
        """Assigns each camera's `found` boxes to tracks, giving `[C, P, 5]` with zeros for unseen tracks."""
        options, axes = self._options, flight.view_axes(angles)
        self._places += self._velocities
        boxes, colors = np.zeros((len(frames), options.people, 5)), np.zeros((len(frames), options.people, 6))
        known = self._live
        for camera, (frame, own) in enumerate(zip(frames, found, strict=True)):
            clothes = np.array([_clothes(frame, box) for box in own]).reshape(-1, 6)
            tracks, rows = self._match(own, clothes, positions[camera], axes[camera])
            boxes[camera, tracks], colors[camera, tracks] = own[rows], clothes[rows]
        self._update(boxes, colors, known, positions, axes)
        return boxes

    @property
    def _live(self) -> np.ndarray:
        return (self._unseen <= PATIENCE) | (np.arange(len(self._unseen)) == 0)

    def _match(
        self, found: np.ndarray, clothes: np.ndarray, position: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Matches tracks to rows of `found`. An unmatched box starts a new track."""
        from scipy.optimize import linear_sum_assignment  # slow to load

        live = np.flatnonzero(self._live)
        costs = np.minimum(self._costs(live, found, clothes, position, axes), GATE)
        tracks, rows = linear_sum_assignment(costs)
        fits = costs[tracks, rows] < GATE
        tracks, rows = live[tracks[fits]], rows[fits]
        spare = np.setdiff1d(np.arange(len(found)), rows)
        free = np.flatnonzero(~self._live)[: len(spare)]
        spare = spare[np.argsort(found[spare, 1] - found[spare, 3])][: len(free)]  # the tallest first
        directions = rays((found[spare, :2] + found[spare, 2:4]) / 2, axes, self._options)
        reach = (BODY_CENTRE - position[2]) / np.minimum(directions[:, 2:], -1e-3)
        self._places[free, :2] = (position + directions * reach.clip(50, 1000))[:, :2]
        self._velocities[free], self._colors[free], self._unseen[free] = 0, clothes[spare], PATIENCE
        return np.concatenate([tracks, free]), np.concatenate([rows, spare])

    def _costs(
        self, live: np.ndarray, found: np.ndarray, clothes: np.ndarray, position: np.ndarray, axes: np.ndarray
    ) -> np.ndarray:
        """Matching costs `[tracks, boxes]`, from the predicted box and the clothing colours."""
        options, corners = self._options, self._places[live, None] * [1, 1, 0] + OUTLINE
        viewed = in_view(corners.reshape(1, -1, 3), position[None, None], axes[None, None])
        pixels = project(viewed := viewed.reshape(corners.shape), options).clip(0, options.resolution)
        expected = np.concatenate([pixels.min(1), pixels.max(1)], -1)
        depth, doubt = viewed[..., 0].mean(1)[:, None, None], 1 + self._unseen[live, None] / 2
        off = (found[:, :4] - expected[:, None]) * depth / options.focal / EDGE_SPREAD
        place = np.log1p((off / doubt[..., None]) ** 2).sum(-1) + 2 * np.log(np.minimum(doubt, 2))
        unlike = np.nan_to_num(clothes - self._colors[live, None]).reshape(len(live), -1, 2, 3) / COLOR_SPREAD
        costs = 1.5 * place + np.log1p((unlike**2).mean(-1)) @ [1.5, 0.5]
        in_frame = (expected[:, 2:] - expected[:, :2]).min(-1, keepdims=True) > 0
        return np.where(in_frame & (depth[..., 0] > 0), costs, GATE)

    def _update(
        self,
        boxes: np.ndarray,
        colors: np.ndarray,
        known: np.ndarray,
        positions: np.ndarray,
        axes: np.ndarray,
    ) -> None:
        seen = boxes[..., 4].max(0) > 0
        places = locate_people(boxes[None], positions[None], axes[None], self._places[None], self._options)[0]
        surprise = (places - self._places) * seen[:, None]
        velocities = (self._velocities + 0.3 * surprise * known[:, None]).clip(-FASTEST, FASTEST)
        self._places, self._velocities = self._places + surprise, velocities * np.where(seen, 1, 0.7)[:, None]
        # The tallest box is the one least hidden.
        clothes = colors[(boxes[..., 3] - boxes[..., 1]).argmax(0), np.arange(len(seen))]
        blended = np.where(np.isnan(self._colors), clothes, 0.9 * self._colors + 0.1 * clothes)
        self._colors[seen], self._unseen = blended[seen], np.where(seen, 0, self._unseen + 1)
        # Two cameras may each have begun a track for one person.
        apart = np.linalg.norm(self._places[:, None] - self._places, axis=-1)
        self._unseen[np.triu((apart < SAME_PLACE) & (self._unseen == 0)[:, None], 1).any(0)] = PATIENCE + 1


def _clothes(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The median colours around the chest and the thighs."""
    (left, top), (width, height) = box[:2], box[2:4] - box[:2]
    columns = (left + width * np.linspace(0.35, 0.65, 5)).astype(int).clip(0, frame.shape[1] - 1)
    rows = (top + height * np.linspace([0.22, 0.55], [0.42, 0.72], 5).T).astype(int).clip(0, len(frame) - 1)
    return np.median(frame[rows[..., None], columns, :3].reshape(2, -1, 3), 1).ravel()

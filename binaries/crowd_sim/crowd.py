"""People who walk between random goals. Centimetres; X forward, Y right, Z up, as in Unreal."""

import math

import numpy as np
from numba import njit

from marl.binaries.crowd_sim.scenes import SCENES, Ground

JOINTS = (
    "head", "neck",
    "right_shoulder", "right_elbow", "right_wrist", "right_hip", "right_knee", "right_ankle",
    "left_shoulder", "left_elbow", "left_wrist", "left_hip", "left_knee", "left_ankle",
)  # fmt: skip
STEP_S = 0.15
MAX_PEOPLE = 40
PERSONAL_SPACE = 90.0
# Columns of `Crowd.people`.
X, Y, HEADING, PHASE, SPEED, SIZE, GOAL_X, GOAL_Y, RIGHT_ARM, LEFT_ARM = range(10)


class Crowd:
    """Each person's state and joints."""

    def __init__(self, count: int, seed: int, ground: Ground = SCENES["open"]) -> None:
        self.ground, self.pillars = ground, ground.pillar_array()
        self._rng = rng = np.random.default_rng(seed)
        self.people = people = np.zeros((count, 10))
        people[:, [X, Y, GOAL_X, GOAL_Y]] = rng.uniform(-0.9, 0.9, (count, 4)) * ground.half_width
        people[:, [HEADING, PHASE]] = rng.uniform(-math.pi, math.pi, (count, 2))
        people[:, SPEED] = rng.uniform(70, 130, count)
        people[:, SIZE] = rng.uniform(0.92, 1.08, count)
        self.clothes = rng.uniform(50, 230, (count, 2, 3))  # shirt and trousers, RGB
        self.joints = np.zeros((count, len(JOINTS), 3))
        for _ in range(10):  # separates people who start on top of each other
            self.step()

    def step(self) -> None:
        """Lets everyone walk for STEP_S."""
        _walk(self.people, self._rng.random((len(self.people), 5)), self.ground.half_width, self.pillars)
        _pose(self.people, self.joints)


@njit(cache=True)
def _walk(people: np.ndarray, uniform: np.ndarray, half_width: float, pillars: np.ndarray) -> None:
    for i, person in enumerate(people):
        dx, dy = person[GOAL_X] - person[X], person[GOAL_Y] - person[Y]
        distance = math.hypot(dx, dy) + 1e-6
        if distance < 60 or uniform[i, 0] < 0.005:
            person[GOAL_X] = (2 * uniform[i, 1] - 1) * 0.9 * half_width
            person[GOAL_Y] = (2 * uniform[i, 2] - 1) * 0.9 * half_width
        dx, dy = dx / distance, dy / distance
        for j in range(len(people) + len(pillars)):
            other = people[j] if j < len(people) else pillars[j - len(people)]
            away_x, away_y = person[X] - other[X], person[Y] - other[Y]
            gap = math.sqrt(away_x**2 + away_y**2) + 1e-6
            if j >= len(people):  # treat a pillar as a person at its near edge
                nearer = max(gap - other[2] + 15, 1.0) / gap
                away_x, away_y, gap = away_x * nearer, away_y * nearer, gap * nearer
            if j != i and gap < PERSONAL_SPACE:
                push = 3 * (1 - gap / PERSONAL_SPACE) / gap
                dx, dy = dx + push * away_x, dy + push * away_y
                overlap = max(0.0, 45 - gap) / gap
                person[X] += overlap * away_x
                person[Y] += overlap * away_y
        turn = (math.atan2(dy, dx) - person[HEADING] + math.pi) % (2 * math.pi) - math.pi
        person[HEADING] += min(max(turn, -0.4), 0.4)
        stride = person[SPEED] * STEP_S * (0.65 + 0.35 * math.cos(turn))
        person[X] = min(max(person[X] + stride * math.cos(person[HEADING]), -half_width), half_width)
        person[Y] = min(max(person[Y] + stride * math.sin(person[HEADING]), -half_width), half_width)
        person[PHASE] += 2 * math.pi * stride / (135 * person[SIZE])
        # Arms also gesture at random, so that a pose cannot be read from the gait alone.
        for arm in range(2):
            person[RIGHT_ARM + arm] = 0.95 * person[RIGHT_ARM + arm] + 0.5 * (uniform[i, 3 + arm] - 0.5)


@njit(cache=True)
def _pose(people: np.ndarray, joints: np.ndarray) -> None:
    body = np.empty((14, 3))  # forward, right, up
    for i, person in enumerate(people):
        hip = 92 + 1.5 * math.cos(2 * person[PHASE])
        body[0] = 3.0, 0.0, hip + 72
        body[1] = 1.0, 0.0, hip + 55
        for limb in range(2):
            side, first = 1 - 2 * limb, 2 + 6 * limb
            phase = person[PHASE] + math.pi * limb
            gesture = abs(person[RIGHT_ARM + limb])
            swing = -0.4 * math.sin(phase) + 0.6 * gesture
            body[first] = 0.0, 19.0 * side, hip + 51
            _extend(body, first, 29.0, swing, side * (0.12 + 0.6 * gesture))
            _extend(body, first + 1, 27.0, swing + 0.35 + gesture, side * 0.1)
            thigh = 0.42 * math.sin(phase)
            body[first + 3] = 0.0, 10.0 * side, hip
            _extend(body, first + 3, 44.0, thigh, 0.0)
            _extend(body, first + 4, 42.0, thigh - 0.1 - 0.7 * max(0.0, math.cos(phase)), 0.0)
        cos, sin = math.cos(person[HEADING]), math.sin(person[HEADING])
        for j in range(14):
            forward, right = body[j, 0] * person[SIZE], body[j, 1] * person[SIZE]
            joints[i, j, 0] = person[X] + cos * forward - sin * right
            joints[i, j, 1] = person[Y] + sin * forward + cos * right
            joints[i, j, 2] = body[j, 2] * person[SIZE]


@njit(cache=True)
def _extend(body: np.ndarray, parent: int, length: float, forward: float, outward: float) -> None:
    """Places the next joint `length` from `parent`, at two angles from straight down."""
    body[parent + 1, 0] = body[parent, 0] + length * math.sin(forward) * math.cos(outward)
    body[parent + 1, 1] = body[parent, 1] + length * math.sin(outward)
    body[parent + 1, 2] = body[parent, 2] - length * math.cos(forward) * math.cos(outward)

"""The `env_config` of active-pose. Centimetres and degrees."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from marl.binaries.crowd_sim.crowd import JOINTS
from marl.binaries.crowd_sim.scenes import SCENES
from marl.envs.active_pose.model_options import BoxNoise, Detector, Path, PoseModel, Size
from marl.envs.active_pose.skeleton import COCO17
from marl.schema.section import Section, setting
from marl.schema.values import Amount, Count, Fraction, PositiveAmount, PositiveCount, switched
from marl.simulators.geometry import focal_length

# Each scene's defaults. The ring radii were tuned with benchmarks/baseline_search.py.
SCENE_DEFAULTS: dict[str, dict[str, object]] = {
    "open": {"people": 7, "highest": 300, "ring_radius": 350},
    "crowd": {"people": 20, "highest": 300, "ring_radius": 275},
    "hall": {"people": 12, "highest": 220, "ring_radius": 275},
}
CommandList = Annotated[
    list[str], BeforeValidator(lambda value: [value] if value and isinstance(value, str) else value or [])
]


class Commands(Section):
    """The UnrealCV commands that drive a build."""

    setup: list[str] = setting([], "Sent once, after connecting.")
    remove: str | None = setting(None, "Sent once for each `{person}` of the level who is not needed.")
    spawn: str = setting("vset /cameras/spawn", "Adds the camera whose id is `{camera}`.")
    reset: CommandList = setting(
        [], "A command or [a list](#resets) that starts an episode. By default the level just keeps running."
    )
    step: str | None = setting(None, "Advances one step. Without it: resume, wait `step_s`, pause.")
    resume: str = setting("vset /action/game/resume", "Unpauses the game.")
    pause: str = setting("vset /action/game/pause", "Pauses the game.")
    joints: str = setting("vget /human/{person}/3d_keypoint", "Returns the x, y and z of each bone.")
    location: str = setting(
        "vget /object/{person}/location", "A person's x, y and z. Without `{person}`, everyone's at once."
    )


class Build(Section):
    """`env_config.simulator`: how to start or reach a simulator, and what its level holds."""

    command: list[Path] | str | None = setting(None, "The launch command. May use `{port}` and `{gpu}`.")
    ini: Path | None = setting(None, "Its `unrealcv.ini`, if it takes no port flag.")
    env: dict[str, str] = setting({}, "Environment variables.")
    attach: list[Annotated[str, Field(pattern=r"^(.+:)?[0-9]{1,5}$", coerce_numbers_to_str=True)]] = setting(
        [], "Instead of `command`: the `[HOST:]PORT` of a running simulator, one per env."
    )
    start_timeout_s: PositiveAmount = setting(300, "Timeout for its port to open, and for its first reply.")
    timeout_s: PositiveAmount = setting(30, "Timeout for each later reply.")
    step_s: PositiveAmount = setting(0.15, "Seconds per step, if there is no step command.")
    commands: Commands = setting({}, "", validate_default=True)
    joints: list[str] | dict[str, str | int] = setting(
        list(JOINTS),
        "Each joint's [bone](#bones), or the joint name of every bone in order, or `coco17`. "
        "Default: the bundled ones.",
    )
    people: str | list[str] = setting(
        "person_{index}", "People's object names, target first. `{index}` counts from 0, `{number}` from 1."
    )
    start_radius: PositiveAmount | None = setting(
        None,
        "The distance of a reset's `{x}` and `{y}` from `origin`. Default: 90% of the scene's radius.",
    )
    first_camera: Count | None = setting(
        None, "The first camera's id. Missing ones are spawned. Default: 1, with [the pawn](#cameras) parked."
    )
    origin: tuple[float, float, float] = setting((0, 0, 0), "The arena's centre, in level coordinates.")

    @field_validator("joints", mode="before")
    @classmethod
    def _names_or_bones(cls, value: object) -> object:
        if isinstance(value, Mapping):
            for joint, bone in value.items():
                if not (isinstance(bone, str) or (type(bone) is int and bone >= 0)):
                    raise ValueError(f"{joint} needs a bone's name, or its index from 0, and not {bone!r}")
        elif isinstance(value, str) and value != "coco17":
            raise ValueError("it should be a mapping of joints to bones, a list of joints, or coco17")
        return COCO17 if value == "coco17" else value

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.command) == bool(self.attach):
            raise ValueError("give either `command` or `attach`")
        return self


class Formation(Section):
    """The parameters of the baseline that keeps a formation around the target."""

    radius: PositiveAmount = setting(200, "The horizontal distance from the target.")
    height: PositiveAmount = setting(300, "The height above the floor.")
    stagger: Amount = setting(0, "How much lower every other camera flies.")
    lead: Amount = setting(1, "How many steps ahead it predicts the target.")
    spread: Fraction = setting(1, "The angle to the nearest teammate, relative to even spacing.")
    spacing: Amount = setting(1, "The cost weight of deviating from `spread`.")
    front: float = setting(0, "The pull toward the target's front; below 0, its back.")


class Greedy(Formation):
    """The parameters of the baseline that also avoids occlusion."""

    dodge: Amount = setting(1, "The cost weight of the target's predicted occlusion.")
    width: PositiveAmount = setting(40, "How near the line of sight someone must be to hide it.")
    foresight: Amount = setting(1, "How many steps ahead it predicts other people.")


class Baselines(Section):
    """`env_config.baselines`: overrides for the scripted baselines' tuned parameters."""

    formation: Formation | None = setting(None, "")
    greedy: Greedy | None = setting(None, "")


class Options(Section):
    """The `env_config` of `active-pose`."""

    scene: Literal["open", "crowd", "hall"] = setting("open", "`open`, `crowd` or `hall`.")
    cameras: Count = setting(3, "2 to 5.", ge=2, le=5)
    people: Count = setting(0, "1 to 20, counting the target. Default: the scene's.", ge=1, le=20)
    fewest_people: PositiveCount | None = setting(
        None, "If set, each episode draws its crowd size between this and `people`."
    )
    episode_steps: PositiveCount = setting(500, "The length of an episode.")
    observed_people: Count = setting(3, "How many bystanders each camera observes.", le=19)
    foresight: bool = setting(False, "Adds [predicted occlusion](#foresight) to the observation.")
    tier: Literal["pixels", "keypoints"] = setting(
        "pixels", "`pixels` renders frames and runs the pose model. `keypoints` simulates its errors instead."
    )
    calibration_views: Count = setting(
        20_000, "Views used to fit the keypoint tier's errors. The teacher uses twice as many.", ge=200
    )

    actions: Literal["discrete", "factored", "continuous"] = setting(
        "discrete", "One combined choice (`discrete`), one choice per axis (`factored`), or `continuous`."
    )
    aim: Literal["rule", "learned"] = setting("rule", "Aim at the target by `rule`, or `learned`.")
    stride: PositiveAmount = setting(30, "The longest move along an axis.")
    action_noise: Amount = setting(0, "The standard deviation of noise on moves and turns, in strides.")
    action_smoothing: Fraction = setting(0, "How much of the last move carries into the next.", lt=1)
    reach: PositiveAmount = setting(650, "How far from the centre a camera may fly.")
    lowest: PositiveAmount = setting(90, "The lowest height of a camera.")
    highest: PositiveAmount = setting(0, "The greatest height of a camera. Default: the scene's.")
    pillars: list[tuple[float, float, PositiveAmount]] = setting(
        [], "The x, y and radius of each pillar in your own `simulator`. Default: the scene's."
    )
    ring_radius: PositiveAmount = setting(0, "The radius of the starting ring. Default: the scene's.")
    ring_height: PositiveAmount = setting(0, "The height of the starting ring. Default: `highest`.")
    person_distance: Amount = setting(150, "The least allowed distance from a camera to a body's centre.")
    camera_distance: Amount = setting(90, "The least allowed distance between cameras.")
    keep_distance: bool = setting(False, "Steers moves away from those limits, using estimated positions.")
    violation_penalty: Amount = setting(0, "Subtracted from a camera's reward per distance violation.")

    resolution: Size = setting((160, 120), "The width and height of a frame.")
    fov: PositiveAmount = setting(90, "The horizontal field of view.", le=170)
    ransac_cm: Amount = setting(0, "The RANSAC inlier threshold for triangulation. 0 turns it off.")
    pose_smoothing: Fraction = setting(
        0, "The weight of joints' [predicted motion](#smoothing). Above 0.6 it adds error.", lt=1
    )

    ctcr: bool = setting(False, "Rewards each camera with its Shapley value. Set `individual_rewards` too.")
    world_dynamics: bool = setting(False, "Adds auxiliary targets that predict the next step.")
    teacher: bool = setting(False, "Adds [ground-truth costs of moves](#the-teacher), for PPO and MAPPO.")
    baselines: Baselines = setting(
        {}, "Overrides the tuned parameters of `formation` and `greedy`.", validate_default=True
    )
    simulator: Build | None = setting(None, "[Your own build](active-pose-own.md#your-unreal-build).")
    pose_model: PoseModel = setting(
        {}, "[Your own pose model](active-pose-own.md#your-pose-model).", validate_default=True
    )
    detector: Detector | None = setting(
        None, "[A person detector](active-pose-own.md#your-detector), used instead of the object mask."
    )
    box_noise: Annotated[BoxNoise | None, BeforeValidator(switched)] = setting(
        None, "`true` adds [simulated detector errors](active-pose-own.md#noisy-boxes) to the boxes."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_the_scene(cls, values: Mapping[str, object]) -> dict[str, object]:
        if values.get("pillars") and not values.get("simulator"):
            raise ValueError("`pillars` describes a `simulator` of your own; the bundled hall has its own")
        scene = name if (name := str(values.get("scene"))) in SCENES else "open"
        values = SCENE_DEFAULTS[scene] | {"pillars": SCENES[scene].pillars} | dict(values)
        return {"ring_height": values["highest"]} | values

    @model_validator(mode="after")
    def _fits(self) -> Self:
        build = self.simulator
        if not (self.lowest <= self.ring_height <= self.highest and self.ring_radius <= self.reach):
            raise ValueError("the starting ring must lie within `reach`, and from `lowest` to `highest`")
        if not build and self.highest >= SCENES[self.scene].ceiling:
            raise ValueError(f"`highest` must be below the ceiling, at {SCENES[self.scene].ceiling:g}")
        if build and isinstance(build.people, list) and len(build.people) < self.people:
            named = len(build.people)
            raise ValueError(f"simulator.people names {named} objects, but `people` is {self.people}")
        if self.fewest_people and self.fewest_people > self.people:
            raise ValueError(f"`fewest_people` must be at most `people`, which is {self.people}")
        if self.fewest_people and build and not any("{people}" in each for each in build.commands.reset):
            raise ValueError("`fewest_people` needs a simulator.commands.reset that takes {people}")
        if self.teacher and (self.aim == "learned" or self.actions == "continuous"):
            raise ValueError(
                "the `teacher` only scores moves, so it needs `aim: rule` and discrete or factored `actions`"
            )
        if self.detector and self.box_noise and self.tier == "pixels":
            raise ValueError("with `tier: pixels`, set either `box_noise` or `detector`, not both")
        if not self.joints:
            raise ValueError("no joint has the same name in simulator.joints and pose_model.joints")
        return self

    def crowd_size(self, seed: int) -> int:
        """How many people an episode has."""
        fewest = self.fewest_people or self.people
        return int(np.random.default_rng([seed, 4]).integers(fewest, self.people, endpoint=True))

    @property
    def found_joints(self) -> list[str]:
        """The joints that the pose model finds, in its order."""
        return self.pose_model.joints if self.pose_model.model else list(JOINTS)

    @cached_property
    def joints(self) -> list[str]:
        """The joints that are scored: the simulator has them, and the model finds them."""
        known = self.simulator.joints if self.simulator else JOINTS
        if isinstance(known, dict):  # a mapping's order may not survive being saved
            return [name for name in self.found_joints if name in known]
        return [name for name in known if name in self.found_joints]

    @cached_property
    def focal(self) -> float:
        """The focal length in pixels."""
        return focal_length(self.fov, self.resolution[0])

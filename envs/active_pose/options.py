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

# What each scene sets, unless it is given. The rings are from benchmarks/baseline_search.py.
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
        [], "One or [a list](#resets) that begins an episode. Without it, the level runs on."
    )
    step: str | None = setting(None, "Advances one step. Without it: resume, wait `step_s`, pause.")
    resume: str = setting("vset /action/game/resume", "Lets time run.")
    pause: str = setting("vset /action/game/pause", "Stops it.")
    joints: str = setting("vget /human/{person}/3d_keypoint", "Answers x, y and z of each bone.")
    location: str = setting(
        "vget /object/{person}/location", "A person's x, y and z. Without `{person}`, everyone's at once."
    )


class Build(Section):
    """`env_config.simulator`: how to start or reach a simulator, and what its level holds."""

    command: list[Path] | str | None = setting(None, "Starts it, with `{port}` and `{gpu}`.")
    ini: Path | None = setting(None, "Its `unrealcv.ini`, if it takes no port flag.")
    env: dict[str, str] = setting({}, "Environment variables.")
    attach: list[Annotated[str, Field(pattern=r"^(.+:)?[0-9]{1,5}$", coerce_numbers_to_str=True)]] = setting(
        [], "In place of `command`: the `[HOST:]PORT` of a running one, for each env."
    )
    start_timeout_s: PositiveAmount = setting(300, "For its port to open, and again for its first reply.")
    timeout_s: PositiveAmount = setting(30, "For a later reply.")
    step_s: PositiveAmount = setting(0.15, "A step's length, where there is no step command.")
    commands: Commands = setting({}, "", validate_default=True)
    joints: list[str] | dict[str, str | int] = setting(
        list(JOINTS),
        "Each joint's [bone](#bones), or all its bones' joint names in order, or `coco17`. "
        "Default: the bundled ones.",
    )
    people: str | list[str] = setting(
        "person_{index}", "Their object names, the target first. `{index}` counts from 0, `{number}` from 1."
    )
    start_radius: PositiveAmount | None = setting(
        None,
        "How far from `origin` a reset's `{x}` and `{y}` lie. Default: 90% of the way to the scene's edge.",
    )
    first_camera: Count | None = setting(
        None, "The first camera's id. Missing ones are spawned. Default: 1, with [the pawn](#cameras) parked."
    )
    origin: tuple[float, float, float] = setting((0, 0, 0), "The middle of the floor, in the level.")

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

    radius: PositiveAmount = setting(200, "From the target, along the floor.")
    height: PositiveAmount = setting(300, "Above the floor.")
    stagger: Amount = setting(0, "How much lower every other camera flies.")
    lead: Amount = setting(1, "The steps by which it anticipates the target.")
    spread: Fraction = setting(1, "The angle to the nearest teammate, as a share of an even ring's.")
    spacing: Amount = setting(1, "The weight of that angle.")
    front: float = setting(0, "The pull toward the target's front; below 0, its back.")


class Greedy(Formation):
    """The parameters of the baseline that also avoids occlusion."""

    dodge: Amount = setting(1, "The weight of the share of the target that would be hidden.")
    width: PositiveAmount = setting(40, "How near the line of sight someone must be to hide it.")
    foresight: Amount = setting(1, "The steps by which it anticipates the others.")


class Baselines(Section):
    """`env_config.baselines`."""

    formation: Formation | None = setting(None, "")
    greedy: Greedy | None = setting(None, "")


class Options(Section):
    """The whole `env_config`."""

    scene: Literal["open", "crowd", "hall"] = setting("open", "`open`, `crowd` or `hall`.")
    cameras: Count = setting(3, "2 to 5.", ge=2, le=5)
    people: Count = setting(0, "1 to 20, with the target. Default: the scene's.", ge=1, le=20)
    fewest_people: PositiveCount | None = setting(
        None, "Mixes crowd sizes: each episode draws its own, from this to `people`."
    )
    episode_steps: PositiveCount = setting(500, "The length of an episode.")
    observed_people: Count = setting(3, "How many others a camera is told of.", le=19)
    foresight: bool = setting(False, "Adds [who will block whom](#foresight) to the observation.")
    tier: Literal["pixels", "keypoints"] = setting("pixels", "`keypoints` trains without frames.")
    calibration_views: Count = setting(
        20_000, "That the keypoint tier learns errors from; the teacher takes twice as many.", ge=200
    )

    actions: Literal["discrete", "factored", "continuous"] = setting(
        "discrete", "One choice of all (`discrete`), one for each axis (`factored`), or `continuous`."
    )
    aim: Literal["rule", "learned"] = setting("rule", "By `rule` at the estimated target, or `learned`.")
    stride: PositiveAmount = setting(30, "The longest move along an axis.")
    action_noise: Amount = setting(0, "The standard deviation added to a move or turn, in strides.")
    action_smoothing: Fraction = setting(0, "The share of the last move that stays in the next.", lt=1)
    reach: PositiveAmount = setting(650, "How far from the middle a camera may fly.")
    lowest: PositiveAmount = setting(90, "And how low.")
    highest: PositiveAmount = setting(0, "And how high. Default: the scene's.")
    pillars: list[tuple[float, float, PositiveAmount]] = setting(
        [], "Each x, y and radius, in a `simulator` of your own. Default: the scene's."
    )
    ring_radius: PositiveAmount = setting(0, "Of the ring where cameras start. Default: the scene's.")
    ring_height: PositiveAmount = setting(0, "Likewise. Default: `highest`.")
    person_distance: Amount = setting(150, "The limit from a camera to the middle of a body.")
    camera_distance: Amount = setting(90, "The limit between cameras.")
    keep_distance: bool = setting(False, "Bends moves that would break a limit, going by estimates.")
    violation_penalty: Amount = setting(0, "Taken from a camera's reward for each broken limit.")

    resolution: Size = setting((160, 120), "Of a frame.")
    fov: PositiveAmount = setting(90, "The horizontal field of view.", le=170)
    ransac_cm: Amount = setting(0, "Above 0, views farther than this from the best pair's are dropped.")
    pose_smoothing: Fraction = setting(
        0, "How far joints lean on their [predicted motion](#smoothing). Above 0.6 it adds error.", lt=1
    )

    ctcr: bool = setting(False, "Pays each camera by its Shapley value. Set `individual_rewards` too.")
    world_dynamics: bool = setting(False, "Feeds auxiliary targets, to learn what happens next.")
    teacher: bool = setting(False, "[Prices every move](#the-teacher) by the true scene, for PPO and MAPPO.")
    baselines: Baselines = setting(
        {}, "`formation` and `greedy`, in place of the searched parameters.", validate_default=True
    )
    simulator: Build | None = setting(None, "[Your own build](active-pose-own.md#your-unreal-build).")
    pose_model: PoseModel = setting(
        {}, "[Your own pose model](active-pose-own.md#your-pose-model).", validate_default=True
    )
    detector: Detector | None = setting(
        None, "[A person detector](active-pose-own.md#your-detector), in place of the object mask."
    )
    box_noise: Annotated[BoxNoise | None, BeforeValidator(switched)] = setting(
        None, "With `true`, boxes [err as a detector's do](active-pose-own.md#noisy-boxes), at no cost."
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
                "the `teacher` prices moves alone, so it needs `aim: rule` and discrete or factored `actions`"
            )
        if self.detector and self.box_noise and self.tier == "pixels":
            raise ValueError("`box_noise` stands in for the `detector` with `tier: keypoints`; drop one here")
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

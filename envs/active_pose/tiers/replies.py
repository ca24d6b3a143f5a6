"""Parses numbers and bone positions from a simulator's text replies."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marl.errors import UnrealCVError, UnrealCVRefusal, nearest

NUMBER = re.compile(r"(?<![\w.])[-+]?[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?")  # not the 01 of spine_01
NAME_KEYS = ("name", "bonename", "bone")


class Bone(NamedTuple):
    """One entry of a JSON reply."""

    name: str
    place: Sequence[float]


def read_numbers(reply: str | bytes, count: int, what: str, least: int | None = None) -> np.ndarray:
    """Parses `count` numbers from plain text, JSON, or Unreal's `X=1.0 Y=2.0 Z=3.0`."""
    found = _all_numbers(_text(reply, what))
    if not (least or count) <= len(found) <= count:
        raise UnrealCVRefusal(f"{what} should be {count} numbers, but came as {len(found)}: {reply[:200]!r}.")
    return found


def read_joints(
    reply: str | bytes, joints: Sequence[str] | Mapping[str, str | int], wanted: Sequence[str]
) -> np.ndarray:
    """Parses the `wanted` joints' positions. `joints` names every bone in order, or maps joints to bones."""
    text = _text(reply, "The pose")
    bones = _bones_in(text)
    places = np.array([bone.place for bone in bones], float)
    # Unreal's names ignore case.
    indices = {bone.name.lower(): index for index, bone in enumerate(bones) if bone.name}
    if not isinstance(joints, Mapping):
        if len(bones) != len(joints):
            places = _all_numbers(text)
        if places.size != 3 * len(joints):
            raise UnrealCVRefusal(
                f"The pose should be {3 * len(joints)} numbers, but came as {places.size}: {text[:200]!r}. "
                "To pick some of its bones, give `joints` as a mapping, such as {left_wrist: hand_l}."
            )
        named = len(bones) == len(joints) and all(name.lower() in indices for name in wanted)
        joints = {name: name if named else joints.index(name) for name in wanted}
    elif not bones:
        places = _all_numbers(text)
    if places.size % 3:
        problem = f"The pose should be 3 numbers a bone, but came as {places.size}"
        raise UnrealCVRefusal(f"{problem}: {text[:200]!r}.")
    places, picked = places.reshape(-1, 3), []
    for joint in wanted:
        bone = joints[joint]
        index = bone if isinstance(bone, int) else indices.get(bone.lower())
        if index is None:
            hint = nearest(str(bone), [each.name for each in bones], cutoff=0)
            if not indices:
                hint = f" It names none, so pick them by index: {text[:200]!r}."
            raise UnrealCVRefusal(f"The pose has no bone named {bone!r}, for {joint}.{hint}")
        if index >= len(places):
            count = len(places)
            raise UnrealCVRefusal(f"The pose has {count} bones, so none has index {index}, for {joint}.")
        picked.append(index)
    return places[picked]


def _text(reply: str | bytes, what: str) -> str:
    if not isinstance(reply, str):
        raise UnrealCVError(f"{what} came as {len(reply)} bytes that are not text.")
    return reply


def _all_numbers(text: str) -> np.ndarray:
    try:
        return np.array(text.split(), float)
    except ValueError:
        return np.array(NUMBER.findall(text), float)


def _bones_in(text: str) -> list[Bone]:
    if not text.lstrip().startswith(("[", "{")):
        return []
    try:
        return list(_bones(json.loads(text), ""))
    except ValueError:  # it only starts like JSON, or holds words for numbers
        return []


def _bones(value: object, name: str) -> Iterator[Bone]:
    """Yields the bones in a JSON value, each named by its `Name` field or else by its key."""
    if isinstance(value, str):  # `vbp` gives a function's outputs as text
        yield from _bones_in(value)
    elif isinstance(value, list):
        if len(value) == 3 and all(isinstance(each, int | float) for each in value):
            yield Bone(name, value)
        else:
            for each in value:
                yield from _bones(each, "")
    elif isinstance(value, dict):
        fields = {key.lower(): each for key, each in value.items()}
        own = next((fields[key] for key in NAME_KEYS if isinstance(fields.get(key), str)), None)
        if {"x", "y", "z"} <= fields.keys():
            yield Bone(own or name, [float(str(fields[axis])) for axis in "xyz"])
        elif "kpworld" in fields:
            yield from _bones(fields["kpworld"], own or name)
        else:
            inner = [bone for key, each in value.items() for bone in _bones(each, key)]
            yield from [Bone(own, inner[0].place)] if own and len(inner) == 1 else inner

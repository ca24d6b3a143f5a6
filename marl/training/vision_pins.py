"""Checks that a run's runners, and any checkpoint that it loads, all use the same vision weights."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from marl.errors import ConfigError, WeightsError
from marl.files import Json
from marl.perception.loading import Use, Uses, push_marks
from marl.runs.checkpoint import Checkpoint
from marl.runs.event_log import EventLog
from marl.runs.perception import is_perception
from marl.schema.section import Values

SHOWN_DIGITS = 12
Purpose = Literal["training", "policy", "opponent"]  # what is taken from a checkpoint


@dataclass(frozen=True)
class Pin:
    """A model, as a checkpoint records it: its Identity, and whether training envs used it."""

    name: str
    source: str
    revision: str
    sha256: str
    in_training: bool

    @property
    def kind(self) -> str:
        """The name of the model's class."""
        return self.name.partition("(")[0]

    @property
    def label(self) -> tuple[str, str]:
        """Its class and file name, which stay the same if the project moves."""
        return self.kind, Path(self.source).name

    @property
    def digest(self) -> str:
        """Its short checksum, in the form that `accept_vision` takes."""
        return f"sha256:{self.sha256[:SHOWN_DIGITS]}"

    def __str__(self) -> str:
        source = f"{self.source.partition('@')[0]}@{self.revision}" if self.revision else self.source
        return f"{self.kind} from {source or 'its factory'} ({self.digest})"


@dataclass
class _Saved:
    """The pins of a checkpoint that a run continues from, or takes an opponent from."""

    folder: Path
    pins: list[Pin]
    whole: bool  # its training goes on, and not only its policy
    other_env: bool  # the `env` or the `env_config` is not its own


class VisionPins:
    """The vision weights that a run's envs use. Runners report theirs with every reply.

    An env may load a model at any step, so a model is compared with the others when it is first reported.
    """

    def __init__(self, accepted: Sequence[str], log: EventLog, is_offline: bool = False) -> None:
        self._is_offline = is_offline
        self._inputs: dict[frozenset[Pin], Path] = {}  # the models behind recorded steps, and where those are
        self._accepted, self._log = tuple(each.removeprefix("sha256:") for each in accepted), log
        self.drop_replay: Callable[[], bool] = lambda: False  # returns whether there is one
        self._pins: dict[tuple[str, str], Pin] = {}  # by request and digest
        self._held: dict[str, set[tuple[str, str]]] = defaultdict(set)  # by runner, in all its processes
        self._pushed: dict[str, int] = {}
        self._saved: _Saved | None = None
        self._opponents: list[_Saved] = []  # of fixed groups

    def check(self, role: str, index: int, uses: Uses) -> None:
        """Pins a runner's models. Refuses one that takes the place of another."""
        if uses.pushed != self._pushed:  # a reply from before a push
            return
        runner, now = f"{role.capitalize()} {index}", {_key(use): _pin(use) for use in uses.models}
        held = {key: self._pins[key] for key in self._held[runner] & self._pins.keys()}
        new = {key: pin for key, pin in now.items() if key not in self._pins}
        known = {pin.sha256 for pin in self._pins.values()}
        for (request, _), pin in new.items():
            rivals = [old for (asked, _), old in self._pins.items() if asked == request]
            if pin.sha256 not in known:  # a new process may have found another file, such as the latest
                rivals += [old for key, old in held.items() if key not in now and old.kind == pin.kind]
            if rivals:
                raise WeightsError(_mixed(runner, rivals[0], pin))
        for saved in self._checkpoints() if new else ():
            self._compare(saved, new.values(), [*self._pins.values(), *new.values()], at_start=False)
        for pin in (pin for pin in new.values() if pin.in_training and pin.sha256 not in known):
            if old := next((old for old in held.values() if old.kind == pin.kind), None):
                message = f"{runner} now trains through {pin}, as well as {old}."
                self._log.note("vision_added", message, runner=index, new=[pin.sha256])
        for key, pin in now.items():
            self._pins[key] = replace(
                pin, in_training=pin.in_training or self._pins.get(key, pin).in_training
            )
        self._held[runner] |= now.keys()
        for recorded, place in self._inputs.items():
            self._compare_input(place, recorded, self._pins.values())

    def hold_to_input(self, place: Path, stored: Sequence[Json]) -> None:
        """Refuses recorded steps that came through other models than the envs' or the other steps'."""
        try:
            recorded = frozenset(Pin(**each) for each in stored)
        except TypeError as error:
            raise ConfigError(f"input: the vision models of {place} are damaged: {error}.") from None
        for pins in (self._pins.values(), *self._inputs):
            self._compare_input(place, recorded, pins)
        self._inputs.setdefault(recorded, place)

    def push(self, weights: Mapping[str, bytes]) -> None:
        """Lets the models of these names have other weights. The runners' next replies pin those."""
        self._pushed |= push_marks(weights)
        self._pins = {key: pin for key, pin in self._pins.items() if pin.name not in weights}
        for saved in self._checkpoints():
            saved.pins = [pin for pin in saved.pins if pin.name not in weights]

    def digests(self, name: str) -> list[str]:
        """The checksums of the models with this name."""
        return sorted({pin.sha256 for pin in self._pins.values() if pin.name == name})

    def forget_checkpoint(self) -> None:
        """Stops comparing models with the last checkpoint, since another is about to be loaded."""
        self._saved = None

    def hold_to(self, checkpoint: Checkpoint, settings: Values, purpose: Purpose) -> bool:
        """Refuses models other than the checkpoint's, now or later, unless the user chose them.

        `settings` are this run's, as a checkpoint would hold them. Returns whether its samples are stale.
        """
        if (stored := checkpoint.manifest.get("vision_models")) is None:  # before format 6
            return False
        other_env = any(
            checkpoint.manifest["settings"].get(key) != settings[key] for key in ("env", "env_config")
        )
        saved = _Saved(
            checkpoint.folder, [Pin(**each) for each in stored["pins"]], purpose == "training", other_env
        )
        pins = list(self._pins.values())
        has_changed = self._compare(saved, pins, pins, at_start=True)
        if purpose == "opponent":
            self._opponents.append(saved)
        else:
            self._saved = saved
        return has_changed

    def to_json(self) -> Json:
        """A checkpoint's `vision_models`. It keeps those that no env has loaded again since a resume."""
        pins = list(dict.fromkeys(self._pins.values()))
        if self._saved and self._saved.whole:
            pins += [old for old in self._saved.pins if all(old.sha256 != pin.sha256 for pin in pins)]
        if self._is_offline:  # the policy has learned from their output, though it may never have loaded them
            recorded = {pin.sha256: pin for each in self._inputs for pin in each}
            pins += [recorded[key] for key in sorted(recorded.keys() - {pin.sha256 for pin in pins})]
        return {"pins": list(map(asdict, pins))}

    def _compare_input(self, place: Path, recorded: Collection[Pin], pins: Iterable[Pin]) -> None:
        ours = [pin for pin in pins if pin.in_training]
        for old in (old for old in recorded if all(old.sha256 != pin.sha256 for pin in ours)):
            new = [pin for pin in ours if all(pin.sha256 != each.sha256 for each in recorded)]
            rivals = [pin for pin in new if is_perception(pin.name) == is_perception(old.name)]
            if rivals and not any(pin.sha256.startswith(self._accepted) for pin in (old, *rivals)):
                raise ConfigError(
                    f"input: {place} was recorded through another vision model.\n  Recorded: {old}\n"
                    f"  Now:      {_listed(rivals)}\nUse that model, or record again. If the two give the "
                    f"same kind of output, give accept_vision={old.digest}"
                )

    def _checkpoints(self) -> list[_Saved]:
        return [self._saved, *self._opponents] if self._saved else self._opponents

    def _compare(self, saved: _Saved, new: Iterable[Pin], held: list[Pin], at_start: bool) -> bool:
        changes = {}
        for pin in new:
            is_added = all(old.sha256 != pin.sha256 for old in saved.pins)
            # A model that comes later may be one that the saved run had yet to need.
            must_be_known = saved.whole and at_start and pin.in_training
            if (rivals := _replaced_by(pin, saved.pins, held)) or (is_added and must_be_known):
                changes[pin] = rivals
        if refused := {pin: old for pin, old in changes.items() if not self._is_meant(saved, pin, old)}:
            raise ConfigError(self._refusal(saved, refused))
        is_stale = saved.whole and any(pin.in_training for pin in changes)
        ending = " The replay now fills again." if is_stale and self.drop_replay() else ""
        for pin, rivals in changes.items():
            saved.pins = [old for old in saved.pins if old not in rivals]
            message = f"The envs see through {pin}, where {saved.folder.name} had {_listed(rivals)}.{ending}"
            self._log.note("vision_changed", message, old=[old.sha256 for old in rivals], new=[pin.sha256])
        return is_stale

    def _is_meant(self, saved: _Saved, pin: Pin, rivals: list[Pin]) -> bool:
        """Whether the user chose this model: by its digest, or by settings where no replay is at stake."""
        is_named = saved.other_env and all((old.kind, old.source) != (pin.kind, pin.source) for old in rivals)
        return pin.sha256.startswith(self._accepted) or (is_named and not saved.whole)

    def _refusal(self, saved: _Saved, changes: Mapping[Pin, list[Pin]]) -> str:
        digests = [
            *dict.fromkeys([*(f"sha256:{each}" for each in self._accepted), *(p.digest for p in changes)])
        ]
        accepted = f"[{', '.join(digests)}]" if len(digests) > 1 else digests[0]
        return (
            f"{saved.folder} was saved with other vision weights.\n"
            f"  Saved: {_listed(old for rivals in changes.values() for old in rivals)}\n"
            f"  Now:   {_listed(changes)}\n"
            "Put the saved ones back, or name their file or revision. To go on with the new ones"
            f"{', and empty any replay' * saved.whole}, give {shlex.quote(f'accept_vision={accepted}')}"
        )


def _replaced_by(pin: Pin, saved: list[Pin], held: list[Pin]) -> list[Pin]:
    """The saved models whose place this one takes. A file that has only moved takes none."""
    kept = {(each.label, each.sha256) for each in held}
    if any((old.label, old.sha256) == (pin.label, pin.sha256) for old in saved):
        return []
    if namesakes := [old for old in saved if old.label == pin.label and (old.label, old.sha256) not in kept]:
        return namesakes
    if any(old.sha256 == pin.sha256 for old in saved):
        return []
    digests = {each.sha256 for each in held}
    return [old for old in saved if old.sha256 not in digests and old.in_training >= pin.in_training]


def _mixed(runner: str, old: Pin, new: Pin) -> str:
    cure = "Put the run's own back, on every node, and resume. `marl push` gives a running job new weights."
    if not new.source:
        cure = (
            "Its factory must give the same weights each time. Put back any file that it loads, pass "
            "`weights` to marl.load_model, or if they are meant to differ, set pin_factories=false."
        )
    return f"{runner} has loaded other vision weights than the run's.\n  Run's: {old}\n  Now:   {new}\n{cure}"


def _key(use: Use) -> tuple[str, str]:
    return use.request, use.identity.sha256


def _pin(use: Use) -> Pin:
    return Pin(*use.identity, use.in_training)


def _listed(pins: Iterable[Pin]) -> str:
    return "; ".join(dict.fromkeys(map(str, pins))) or "no such model"

"""A run's `input` and `output`: it gives recorded steps to the learners, and writes the runners' own."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import methodcaller
from pathlib import Path

import numpy as np

from marl import activity
from marl.envs.specs.preprocessing import raw_team
from marl.errors import ConfigError
from marl.files import Json, LineFile
from marl.learning.recorded_streams import CHUNK_BYTES, Streams, replayed_streams, streams_of
from marl.processes.events import cause_of
from marl.recordings.folder import Appender, Recording
from marl.recordings.format import Columns, blank_columns, team_difference
from marl.recordings.sources import LIST, entry_for, header_of
from marl.runs.checkpoint import Checkpoint
from marl.runs.perception import check_reading, is_perception
from marl.sampling.opponents import learning_groups
from marl.training.deployment import Deployment
from marl.training.loop import UPDATES, Loop

logger = logging.getLogger("marl")
ROUND_UPDATES = 250  # on `input` alone, in one iteration
MOST_EPISODES, MOST_PERCEIVED = 256, 16  # that are converted side by side; with `perception`, the second
MOST_PERCEIVERS = 8  # runners that convert at once, since the main process holds a chunk of frames for each
LAST_EPISODES_S = 20.0  # how long a run that stops waits for its runners' last episodes
STATES = ("state", "state_pixels")


class Input:
    """Checks that the sources fit the run, unpacks them for the learners, and runs the updates on them."""

    def __init__(self, deployment: Deployment, loop: Loop, folder: Path, needs_state: bool) -> None:
        self._deployment, self._loop, self._folder = deployment, loop, folder
        self._settings, self._team, self._sources = deployment.settings, deployment.team, deployment.sources
        self._groups = learning_groups(self._team, self._settings)
        self._given_at = -1  # the count of learner restarts when they last got the steps
        deployment.learners.first(methodcaller("check_takes_input"))
        for source in self._sources:
            if difference := team_difference(header_of(source).team, raw_team(self._team), needs_state):
                raise ConfigError(f"input: {source.folder} records another team. {difference}")
            if isinstance(source, Checkpoint):
                self._check_replay(source)
                pins: list[Json] = source.manifest.get("vision_models", {"pins": []})["pins"]
                deployment.pins.hold_to_input(source.folder, [each for each in pins if each["in_training"]])
            else:
                for file, models in source.models.items():
                    deployment.pins.hold_to_input(file, models)

    @property
    def is_due(self) -> bool:
        """Whether the next round learns from `input` alone."""
        return self._settings.is_offline or self._loop.owes_updates

    def prepare(self) -> None:
        """Gives the learners the steps, unless they have them."""
        learners, log = self._deployment.learners, self._deployment.event_log
        is_new = self._given_at < 0 and not self._loop.position  # or the normalisers have had them
        while self._given_at != (restarts := log.counts.get("learner_restart", 0)):
            activity.begin("Reading `input`")
            learners.each(methodcaller("drop_recorded"))
            steps, is_paid = dict.fromkeys((group.name for group in self._groups), 0), False
            for streams in self._streams():
                learners.each(methodcaller("take_recorded", streams, self._folder, is_new))
                for name, stream in streams.items():
                    steps[name] += int((stream["acted"] & stream["present"]).any(1).sum())
                    is_paid |= bool(stream["reward"].any())
                activity.reword(f"Reading `input`, of which {max(steps.values()):,} steps are ready")
            if empty := [name for name, count in steps.items() if not count]:
                raise ConfigError(f"input holds no step in which the group {empty[0]!r} acts. Record more.")
            log.note("input_read", f"`input` holds {max(steps.values()):,} steps.", steps=max(steps.values()))
            if self._settings.replays_rewards and not is_paid:
                log.note(
                    "no_reward",
                    "`input` holds no reward, and this algorithm learns from rewards. Record them too, or "
                    "clone the actions with algorithm=bc.",
                )
            self._given_at = restarts
            activity.begin("Learning from `input`" if self.is_due else "Training")

    def run_round(self) -> None:
        """Runs one round of updates on `input` alone."""
        done = self._loop.counts[UPDATES]
        left = self._settings.updates_on_input - done
        updates = min(left, ROUND_UPDATES) if left > 0 else ROUND_UPDATES
        with self._loop.split.timing("learner"):
            results = self._deployment.learners.each(methodcaller("learn_from_input", done, updates))[0]
        if results:  # else a learner was lost, and its successor has no steps yet
            self._loop.count_updates(updates, results)

    def _streams(self) -> Iterator[Streams]:
        for source in self._sources:
            if isinstance(source, Checkpoint):
                replays = source.read("training")["learner_group"]["learner"]["replay"]
                for group in self._groups:
                    yield from ({group.name: each} for each in replayed_streams(replays[group.name], group))
                continue
            chunks, at_once = self._chunks(source), min(self._deployment.runners.size, MOST_PERCEIVERS)
            while taken := list(islice(chunks, at_once if self._settings.perception else 1)):
                try:
                    yield from self._converted(taken)
                except ConfigError as error:
                    raise ConfigError(f"input: in {source.folder}: {error}") from None
                taken.clear()  # before the next frames are unpacked

    def _chunks(self, recording: Recording) -> Iterator[list[Columns]]:
        team, recorded = raw_team(self._team), recording.header.team
        unusable = [
            *STATES * (recorded.state != team.state),
            *["targets"] * (recorded.targets != team.targets),
        ]
        most = MOST_PERCEIVED if self._settings.perception else MOST_EPISODES
        row_bytes = max(sum(map(np.size, blank_columns(each, 1).values())) for each in (team, self._team))
        chunk, rows = list[Columns](), 0
        for episode in recording.episodes():
            if unusable:
                blank = blank_columns(team, len(episode["step"]))
                episode |= {name: blank[name] for name in unusable}
            if len(episode["step"]) > 1:
                chunk.append(episode)
                rows += len(episode["step"])
            if len(chunk) == most or rows * row_bytes > CHUNK_BYTES:
                yield chunk
                chunk, rows = [], 0
        if chunk:
            yield chunk

    def _converted(self, chunks: list[list[Columns]]) -> list[Streams]:
        """The chunks' streams, in order. With `perception`, each runner's model takes one chunk."""
        if not self._settings.perception:
            return [streams_of(episodes, self._team, self._settings) for episodes in chunks]
        runners, found = self._deployment.runners, dict[int, Streams]()
        calls = [methodcaller("perceive", episodes, self._team) for episodes in chunks]
        while waiting := [number for number in range(len(chunks)) if number not in found]:
            given = dict(zip(runners.ready(), waiting, strict=False))  # a lost runner's is given again
            results = runners.call({runner: calls[number] for runner, number in given.items()})
            found |= {given[runner]: streams for runner, streams in results.items()}
        return [found[number] for number in range(len(chunks))]

    def _check_replay(self, saved: Checkpoint) -> None:
        """A replay holds steps as its own run saw them and was paid, so this run must be alike."""
        settings, then = self._settings, saved.manifest["settings"]
        check_reading(saved, settings.perception, is_resuming=True, is_opponent=False)
        paid_apart = bool(then.get("individual_rewards") or then.get("mixer", "") is None)
        same_rewards = paid_apart == settings.pays_agents and then["team_reward"] == settings.team_reward
        for differs, problem in [
            (saved.team != self._team, "its groups, state, resizing, stacking or `perception` differ"),
            ({each.name for each in self._groups} - {*saved.trained_groups()}, "other groups learned in it"),
            (not same_rewards and settings.replays_rewards, "its `team_reward` or individual rewards differ"),
            (settings.recurrent, "`recurrent` needs whole episodes"),
            (not same_rewards and len(self._sources) > 1, "its rewards are not shaped as the others'"),
        ]:
            if differs:
                raise ConfigError(
                    f"input: the replay of {saved.folder} does not fit this run, since {problem}.\n"
                    f"  Saved: {saved.team.describe()}\n  Now:   {self._team.describe()}\n"
                    "A recording, from `output` or `marl record`, has no such limit."
                )


class Output:
    """Writes the episodes that runners hand in. `run` is the run folder that lists the new files."""

    def __init__(self, deployment: Deployment, recording: str | Path, run: Path) -> None:
        self._deployment, self._lost = deployment, 0
        self._appender = Appender(recording, deployment.runners.each(methodcaller("recording_header"))[0])
        if any(each.folder.resolve() == self._appender.folder.resolve() for each in deployment.sources):
            raise ConfigError(f"output: {recording} is also in `input`, which must not change. Use another.")
        listed = LineFile(run / LIST)
        self._appender.on_new_file = lambda file: listed.append(json.dumps(entry_for(file, run)))
        self._has_begun = False

    def write(self, runner: int, episodes: Sequence[bytes]) -> None:
        """Adds one runner's episodes. Raises OSError if they cannot be written."""
        if episodes:
            self._appender.append(episodes, runner, self._env_models())

    def keep(self, runner: int, episodes: Sequence[bytes]) -> None:
        """Adds episodes of training, which goes on if the disk is full."""
        self._has_begun = True
        try:
            self.write(runner, episodes)
        except OSError as error:
            before, self._lost = self._lost, self._lost + len(episodes)
            if self._lost.bit_length() > before.bit_length():  # each time that the count has doubled
                message = f"Up to {self._lost:,} episodes so far could not be recorded. {cause_of(error)}"
                self._deployment.event_log.note("recording_failed", message)

    def close(self) -> None:
        """Adds the episodes that the runners still hold. A failure only warns, so as to hide no other."""
        runners = self._deployment.runners
        try:
            calls = dict.fromkeys(runners.up if self._has_begun else (), methodcaller("last_recorded"))
            for runner, episodes in runners.call(calls, LAST_EPISODES_S).items():
                self.keep(runner, episodes)
        except Exception as error:
            logger.warning(f"The last episodes could not be recorded. {cause_of(error)}")

    def _env_models(self) -> list[Json]:
        """The env's own vision models. Of a source, which may be a path or a URL, only the name is kept."""
        pins = self._deployment.pins.to_json()["pins"]
        own = [each for each in pins if each["in_training"] and not is_perception(each["name"])]
        return [each | {"source": Path(each["source"].partition("?")[0]).name} for each in own]

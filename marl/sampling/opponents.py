"""The players that do not learn: `fixed_groups`, and the past policies of `self_play`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from marl.config.settings import Settings
from marl.envs.adapters.results import ByAgent
from marl.envs.registry import find_callable
from marl.envs.specs.encoding import ObsBatch, Slots
from marl.envs.specs.groups import Group, Team, module_id
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.scripts import Script
from marl.errors import ConfigError, EnvError
from marl.processes.events import cause_of
from marl.recordings.actions import ActionUnits
from marl.runs.checkpoint import Checkpoint, SavedActor
from marl.sampling.acting import Chosen, Exploration, Policy, Request, act_together

Weights = dict[str, dict[str, np.ndarray]]  # by group and name


class PastWeights(NamedTuple):
    """One past version of a group's opponents."""

    id: int
    weights: Weights


class PastActors(NamedTuple):
    """The same, built."""

    id: int
    actors: dict[str, Policy]


class LineUps:
    """Which past policies play in each env's episode."""

    def __init__(self, team: Team, envs: int, past_share: float) -> None:
        self._groups, self._past_share = team.groups, past_share
        self._playing: dict[int, PastActors] = {}  # by env
        self.learns = np.ones((envs, len(team.groups)), bool)  # whether a group's rows are its own policy's

    def begin(self, env: int, offers: Mapping[str, PastActors], rng: np.random.Generator) -> dict[str, int]:
        """Draws an episode's players from each group's `offers`. Returns the past groups' versions."""
        self._playing.pop(env, None)
        past = {}
        if offers and rng.random() < self._past_share:
            self._playing[env] = offer = list(offers.values())[rng.integers(len(offers))]
            past = dict.fromkeys(offer.actors, offer.id)
        self.learns = self.learns.copy()  # a rollout may hold the old one
        self.learns[env] = [group.name not in past for group in self._groups]
        return past

    def act(
        self,
        envs: np.ndarray,
        obs_batch: ObsBatch,
        memory: np.ndarray,
        explore: Exploration | None,
        chosen: Chosen,
    ) -> None:
        """Overwrites the actions and the next memory in `chosen`, where a past policy plays in `envs`."""
        actions, remembered, requests, places = chosen["action"], chosen["memory"], [], []
        row_of = {env: row for row, env in enumerate(envs.tolist())}
        for group in self._groups:
            acting, rows_of = np.any(obs_batch.present[:, group.index], axis=1), dict[Policy, list[int]]()
            for env, past in self._playing.items():
                if env in row_of and acting[row_of[env]] and group.name in past.actors:
                    rows_of.setdefault(past.actors[group.name], []).append(row_of[env])
            for actor, played in rows_of.items():
                seen = {name: column[played] for name, column in obs_batch.of(group).items()}
                rows, slots, size = np.array(played)[:, None], group.slots, actor.memory_size
                requests.append(Request(actor, seen, memory[rows, slots, :size], explore))
                places.append((rows, slots, group.action_width, size))
        for (rows, slots, width, size), (own, kept, _) in zip(places, act_together(requests), strict=True):
            actions[rows, slots, :width], remembered[rows, slots, :size] = own, kept


def learning_groups(team: Team, settings: Settings) -> list[Group]:
    """The groups that are not fixed."""
    try:
        fixed = {team.group(name).name for name in settings.fixed_groups}
    except ConfigError as error:
        raise ConfigError(f"fixed_groups: {error} To part the agents otherwise, set `groups`.") from None
    if len(fixed) == len(team.groups):
        raise ConfigError("fixed_groups holds every group, so nothing would learn.")
    return [group for group in team.groups if group.name not in fixed]


def read_policies(settings: Settings) -> dict[str, SavedActor]:
    """The saved actors of fixed groups. The trainer reads them once, since their run may go on."""
    found = {}
    for name, player in settings.fixed_groups.items():
        if isinstance(player, dict) and "policy" in player:
            actors = Checkpoint(player["policy"]).actors()
            wanted = module_id(player.get("group", name))
            if wanted not in actors and (len(actors) > 1 or "group" in player):
                raise ConfigError(
                    f"fixed_groups.{name}: {player['policy']} has no policy for a group {wanted!r}. "
                    f"Set `group` to one of: {', '.join(actors)}."
                )
            found[module_id(name)] = actors.get(wanted) or next(iter(actors.values()))
    return found


def their_checkpoints(settings: Settings) -> list[Checkpoint]:
    """Those in which the saved policies of fixed groups were trained."""
    players = [each for each in settings.fixed_groups.items() if isinstance(each[1], dict)]
    found = [(name, Checkpoint(player["policy"])) for name, player in players if "policy" in player]
    return [saved for name, saved in found if module_id(name) not in saved.manifest["fixed"]]


def check_fits(saved: SavedActor, group: Group) -> None:
    """Refuses an actor of other spaces. Names may differ, so that one side's policy can play the other."""
    then, now = (
        [(agent.observation, agent.actions) for agent in each.agents] for each in (saved.group, group)
    )
    if then != now:
        raise ConfigError(
            f"fixed_groups.{group.name}: the saved policy has other agents or spaces.\n"
            f"  Saved: {saved.group.describe()}\n  Now:   {group.describe()}"
        )


def scripts_for(envs: EnvPool, settings: Settings) -> list[Script]:
    """The scripts of fixed groups, for these envs."""
    team, count = envs.team, envs.num_envs
    return [
        Script(find_callable(player["script"], f"fixed_groups.{name}"), [team.group(name)], count)
        for name, player in settings.fixed_groups.items()
        if isinstance(player, dict) and "script" in player
    ]


class ScriptForLearners(Script):
    """One script in the policy's place, for all the groups that learn. Errors name its option, `key`."""

    def __init__(self, source: str, key: str, envs: EnvPool, settings: Settings) -> None:
        super().__init__(find_callable(source, key), learning_groups(envs.team, settings), envs.num_envs)
        self._label, self._units, self._is_local = f"{key} {source}", ActionUnits(envs.team), settings.local

    def act(self, env: int, slots: Slots, observations: ByAgent, infos: ByAgent) -> ByAgent:
        try:
            actions = super().act(env, slots, observations, infos)
            for agent, action in actions.items():  # an env that lets a wrong one pass would score it
                self._units.flatten(slots[agent], action)
        except Exception as error:
            if self._is_local:
                raise
            raise EnvError(f"{self._label} failed. {cause_of(error)}") from error
        return actions

"""Plays runs against each other, or as teammates."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean

from marl import activity
from marl.config.layers import parse_override
from marl.envs.specs.preprocessing import raw_team
from marl.errors import ConfigError
from marl.experiments.scoring import Trained, opened, playing, saved_experiment
from marl.runs.checkpoint import acting_of
from marl.runs.results import CrossPlay, Match, PairScore, Seat, unquoted
from marl.sampling.rollout import Episode, as_scored

RANDOM = "random"


def play_match(run: Path, against: str, overrides: Sequence[str], episodes: int) -> Match:
    """How each of a run's groups does against the other groups of the run `against`, or against `random`."""
    if any("fixed_groups" in parse_override(each) for each in overrides):
        raise ConfigError("--against and fixed_groups both choose the opponents. Give one of them.")
    with opened(run) as own, nullcontext() if against == RANDOM else opened(against) as rival:
        if len(own.saved.team.groups) < 2:
            raise ConfigError(f"--against needs opposed groups, but {run} has only one. See `groups`.")
        return _match(own, rival, overrides, episodes)


def _match(first: Trained, rival: Trained | None, overrides: Sequence[str], episodes: int) -> Match:
    run, saved, against = first.run, first.saved, rival.name if rival else RANDOM
    theirs = rival.saved.manifest["parts"]["policy"] if rival else saved.team.members
    player = {"policy": str(rival.saved.folder)} if rival else RANDOM
    seats, trained = {}, saved.trained_groups()
    # A group that was fixed in training stays so, unless the rival has a policy for it.
    kept = saved_experiment(run, saved, overrides).settings.fixed_groups
    for group in trained:
        fixed = {other: player for other in saved.team.members if other != group and other in theirs}
        if fixed and all(other in fixed for other in trained if other != group):
            seats[group] = saved_experiment(run, saved, [*overrides, {"fixed_groups": kept | fixed}])
    if not seats:
        raise ConfigError(
            f"{against} has no opponents for this run. It has policies for {', '.join(theirs)}, and the "
            f"groups are {', '.join(saved.team.members)}."
        )

    from marl.sampling import evaluation  # loads torch, so only once the experiments have been accepted

    results: dict[str, Seat] = {}
    for group, experiment in seats.items():
        with playing(experiment, saved, episodes) as trainer:
            seeds = evaluation.unseen_seeds(experiment.settings.seed or 0, episodes)
            activity.begin(f"Playing {episodes} episodes as {group}")
            shares = trainer.runners.map_seeds(lambda share, runner: runner.play(share, None), seeds)
        played = as_scored([episode for share in shares for episode in share])
        own, others = zip(*(_returns(episode, group) for episode in played), strict=True)
        margins = [mine - their for mine, their in zip(own, others, strict=True)]
        ended = [margin for margin, each in zip(margins, played, strict=True) if not each.has_failed]
        # A failed episode gets the worst margin of any that ended, or its own if that is lower.
        margins = [
            min([margin, *ended]) if each.has_failed else margin
            for margin, each in zip(margins, played, strict=True)
        ]
        results[group] = {
            "episode_return": fmean(own),
            "opponents_return": fmean(others),
            "margin": evaluation.paired_interval(margins),
            "won": sum(margin > 0 for margin in ended),
            "drawn": ended.count(0),
            "lost": len(played) - sum(margin >= 0 for margin in ended),
            "failed_episodes": len(played) - len(ended),
            "cut_episodes": sum(each.is_cut for each in played),
            "varied": len({*zip(own, others, map(len, played), strict=True)}) > 1,
        }
    return {"episodes": episodes, "checkpoint": first.name, "against": against, "seats": results}


def cross_play(runs: Sequence[Path], overrides: Sequence[str], episodes: int) -> CrossPlay:
    """The score of each pair of runs as one team, in the first run's env.

    The row's run plays the first half of the agents that learned, rounded up, and the column's the others.
    """
    with ExitStack() as stack:
        players = [stack.enter_context(opened(run)) for run in runs]
        slots = _shared_slots(players)
        halves = slots[: (len(slots) + 1) // 2], slots[(len(slots) + 1) // 2 :]
        experiments = [saved_experiment(each.run, each.saved, overrides) for each in reversed(players)][::-1]

        from marl.experiments.policy import Teammates  # these load torch
        from marl.sampling import evaluation

        for each, experiment in zip(players, experiments, strict=True):
            if each.saved.manifest.get("acting", "greedy") is None:
                with playing(
                    experiment, each.saved, episodes, keeps_choice=not overrides, settles_choice=True
                ):
                    pass
        sides = [
            partial(Teammates, each.saved, experiment.settings.network.encoder)
            for each, experiment in zip(players, experiments, strict=True)
        ]
        seeds = evaluation.unseen_seeds(experiments[0].settings.seed or 0, episodes)

        def score(row: int, column: int) -> PairScore:
            pair, name = (sides[row], sides[column]), f"runs {row + 1} and {column + 1}"
            played = evaluation.play_scripts(
                trainer.runners,
                seeds,
                name,
                lambda _: [side(half) for side, half in zip(pair, halves, strict=True)],
            )
            interval = evaluation.paired_interval([episode.team_return for episode in played])
            return {**evaluation.score_of(played), "interval": interval}

        with playing(experiments[0], players[0].saved, episodes) as trainer:
            table = [[score(row, column) for column in range(len(runs))] for row in range(len(runs))]
    row_agents, column_agents = (
        [unquoted(players[0].saved.team.agents[slot].name) for slot in half] for half in halves
    )
    return {
        "episodes": episodes,
        "checkpoints": [each.name for each in players],
        "acting": [acting_of(each.saved.manifest) for each in players],
        "row_agents": row_agents,
        "column_agents": column_agents,
        "table": table,
    }


def _shared_slots(players: Sequence[Trained]) -> list[int]:
    """The agents that learned in every run. Refuses runs that cannot form one team."""
    first = players[0].saved.team
    slots = [
        sorted(s for name in p.saved.trained_groups() for s in p.saved.team.members[name]) for p in players
    ]
    for each, own in zip(players, slots, strict=True):
        if raw_team(each.saved.team).agents != raw_team(first).agents or own != slots[0]:
            raise ConfigError(
                f"--with needs runs that trained the same agents, with the same spaces.\n"
                f"  {players[0].name}: {first.describe()}\n  {each.name}: {each.saved.team.describe()}"
            )
        if each.saved.manifest["network"].get("communication"):
            raise ConfigError(
                f"{each.name} was trained with `communication`, and its agents cannot exchange messages with "
                "another run's. Leave it out of --with."
            )
    if len(slots[0]) < 2:
        raise ConfigError("--with needs at least two agents that learned, and these runs have one.")
    return slots[0]


def _returns(episode: Episode, group: str) -> tuple[float, float]:
    """The group's return, and the mean return of the other groups."""
    returns = episode.group_returns
    return returns[group], fmean(value for name, value in returns.items() if name != group)

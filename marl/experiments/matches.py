"""Setting one run's groups against another's."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from marl.config.layers import parse_override
from marl.errors import ConfigError
from marl.experiments.scoring import playing, saved_experiment
from marl.runs.checkpoint import Checkpoint
from marl.runs.results import Match, Seat
from marl.sampling.rollout import Episode, as_scored

RANDOM = "random"


def play_match(run: Path, against: str, overrides: Sequence[str], episodes: int) -> Match:
    """How each of a run's groups does against the other groups of the run `against`, or against `random`."""
    if any("fixed_groups" in parse_override(each) for each in overrides):
        raise ConfigError("--against and fixed_groups both choose the opponents. Give one of them.")
    saved, rival = Checkpoint(run), None if against == RANDOM else Checkpoint(against)
    if len(saved.team.groups) < 2:
        raise ConfigError(f"--against needs opposed groups, but {run} has only one. See `groups`.")
    rival_name = str(rival.folder.resolve()) if rival else RANDOM
    run, saved.folder = run.expanduser().resolve(), saved.folder.resolve()
    theirs = rival.manifest["parts"]["policy"] if rival else saved.team.members
    player = {"policy": rival_name} if rival else RANDOM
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
            shares = trainer.runners.map_seeds(lambda share, runner: runner.play(share, None), seeds)
        played = as_scored([episode for share in shares for episode in share])
        own, others = zip(*(_returns(episode, group) for episode in played), strict=True)
        margins = [mine - their for mine, their in zip(own, others, strict=True)]
        ended = [margin for margin, each in zip(margins, played, strict=True) if not each.has_failed]
        # One that failed counts as the worst that ended, unless it stood worse.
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
    return {"episodes": episodes, "checkpoint": str(saved.folder), "against": rival_name, "seats": results}


def _returns(episode: Episode, group: str) -> tuple[float, float]:
    """The group's, and the mean of the others'."""
    returns = episode.group_returns
    return returns[group], fmean(value for name, value in returns.items() if name != group)

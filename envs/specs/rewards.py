"""How the agents' rewards become their groups', and when that would teach the wrong thing."""

from collections.abc import Container

import numpy as np

from marl.envs.specs.groups import Group, Team

COMPARED_AGENTS = 128  # of a group, since every pair is compared


class TeamRewards:
    """The mean or the sum of each group's rewards, and last of all the groups that learn.

    A mean is over every agent that the episode has had, so that a death cannot raise it. While a group's
    members have only ever been paid alike, their reward is taken to be shared, and counts once however many
    are left. `unequal` has the columns where they have not; a runner's pools of envs share it.
    """

    def __init__(
        self, team: Team, learning: Container[str], envs: int, mean: bool, unequal: set[int]
    ) -> None:
        self._members = np.zeros((len(team.agents), len(team.groups) + 1), np.float32)
        for column, group in enumerate(team.groups):
            self._members[group.slots, column] = 1
            self._members[group.slots, -1] = group.name in learning
        self._teams = set(np.flatnonzero(self._members.sum(0) > 1).tolist())
        self._mean, self._unequal = mean, unequal
        self._joined = np.zeros((envs, len(team.agents)), bool)

    def begin(self, envs: np.ndarray) -> None:
        """Starts an episode in each of these envs."""
        self._joined[envs] = False

    def combine(self, acted: np.ndarray, reward: np.ndarray, is_one: np.ndarray) -> np.ndarray:
        """`[E, groups + 1]`, from `[E, N]`. `is_one` `[E]` says that the env gave one number for all."""
        involved = acted | (reward != 0)
        total, count = reward @ self._members, np.maximum(involved @ self._members, 1)
        if not self._mean:
            return np.where(is_one[:, None], total / count, total)
        self._joined |= involved
        if self._teams - self._unequal and (reward != reward[:, :1]).any():
            self._note_unequal(involved, reward)
        if self._unequal and not involved.all():
            places = np.ix_(~is_one, np.array(sorted(self._unequal)))
            count[places] = np.maximum(self._joined @ self._members, 1)[places]
        return total / count

    def _note_unequal(self, involved: np.ndarray, reward: np.ndarray) -> None:
        for column in self._teams - self._unequal:
            counted = involved & (self._members[:, column] > 0)
            high = reward.max(1, where=counted, initial=-np.inf, keepdims=True)
            if (counted & ~np.isclose(reward, high, atol=0)).any():
                self._unequal.add(column)


def rivalry(group: Group, rewards: np.ndarray) -> str | None:
    """A warning, if the members' `rewards` `[steps, N]` show that they compete."""
    if np.abs(rewards.sum(1)).max() < 1e-5 * np.abs(rewards).max():
        problem = f"The rewards in the group {group.name!r} cancel out, so its team reward is 0."
    elif pair := _opposed(rewards):
        first, second = (group.agents[member].name for member in pair)
        problem = (
            f"In the group {group.name!r}, {first} gains when {second} loses. Both learn from the team's "
            "reward, so one may learn to lose."
        )
    else:
        return None
    return (
        f"{problem} If its agents compete, part them with `groups` or self_play=true, or set "
        "individual_rewards=true with dqn, ppo or mappo."
    )


def _opposed(rewards: np.ndarray) -> list[int]:
    """Two members whose rewards move against each other, if there are any."""
    members = np.unique(np.linspace(0, rewards.shape[1] - 1, COMPARED_AGENTS).round().astype(int))
    values = rewards[:, members].astype(float)
    paid, signs = (values != 0).astype(float), np.sign(values)
    together = paid.T @ paid  # the steps at which both are paid
    # Rare events, such as a catch, show in the signs. Dense rewards may both be negative throughout.
    rare = (together >= 5) & (signs.T @ signs <= -0.9 * together)
    dense = together >= max(1000, 0.9 * len(values))
    values -= values.mean(0)
    sizes = np.linalg.norm(values, axis=0)
    correlation = values.T @ values / np.maximum(np.outer(sizes, sizes), 1e-300)
    found = np.argwhere((rare & (correlation < -0.2)) | (dense & (correlation < -0.5)))
    return members[found[0]].tolist() if len(found) else []


class RivalryWatch:
    """Looks for a `rivalry` in a group's first rewards, each time that their number has doubled."""

    LONGEST = 2**15

    def __init__(self, group: Group) -> None:
        self._group, self._rewards, self._due = group, list[np.ndarray](), 0

    def add(self, rewards: np.ndarray) -> str | None:
        """The warning, once at most. `rewards` are the whole team's, `[steps, agents]`."""
        if self._due > self.LONGEST or not (self._rewards or rewards[:, self._group.index].any()):
            return None
        self._rewards.append(rewards[:, self._group.index])
        if (steps := sum(map(len, self._rewards))) < self._due:
            return None
        warning = rivalry(self._group, np.concatenate(self._rewards))
        self._due = 2 * (self.LONGEST if warning else steps)
        if self._due > self.LONGEST:
            self._rewards = []
        return warning

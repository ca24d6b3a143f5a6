"""What absent agents last saw and did, so that a learner can credit them with what is paid meanwhile."""

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Team
from marl.envs.vector.pool import Transition


class Absences:
    """The agents that have acted in their episode, and do not act now.

    Its arrays are replaced and never overwritten, since a rollout buffer may hold them.
    """

    def __init__(self, team: Team, envs: int) -> None:
        shape = (envs, len(team.agents))
        self.waited = np.zeros(shape, np.int32)  # the steps since the agent's last action; 0 for the others
        self.last_action = np.zeros((*shape, team.everyone.action_width), np.float32)
        self.has_any = False

    def begin(self, envs: np.ndarray) -> None:
        """Starts an episode in each of these envs."""
        if self.has_any:
            self.waited = self.waited.copy()
            self.waited[envs] = 0

    def advance(self, before: ObsBatch, actions: np.ndarray, step: Transition) -> None:
        """Takes in a step, and writes the last observations of absent agents into it."""
        envs, after = step.envs, step.obs_batch
        self.waited, self.last_action = self.waited.copy(), self.last_action.copy()
        waiting = (before.present | (self.waited[envs] > 0)) & ~after.present & ~step.terminated[:, None]
        self.waited[envs] = (self.waited[envs] + 1) * waiting
        self.last_action[envs] = np.where(before.present[..., None], actions, self.last_action[envs])
        self.has_any = bool(self.waited.any())
        held = waiting & ~after.cut
        after.obs[held], after.pixels[held] = before.obs[held], before.pixels[held]

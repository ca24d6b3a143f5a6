"""What absent agents last saw and did, so that a learner can credit them with what is paid meanwhile."""

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Team
from marl.envs.vector.pool import Transition


class Absences:
    """The agents that have acted in their episode, and do not act now. Its arrays are never overwritten."""

    def __init__(self, team: Team, envs: int) -> None:
        shape, everyone = (envs, len(team.agents)), team.everyone
        self.waited = np.zeros(shape, np.int32)  # the steps since the agent's last action; 0 for the others
        self.last_action = np.zeros((*shape, everyone.action_width), np.float32)
        self._any = False

    def begin(self, envs: np.ndarray) -> None:
        """Starts an episode in each of these envs."""
        if self._any:
            self.waited = self.waited.copy()
            self.waited[envs] = 0

    def advance(self, before: ObsBatch, actions: np.ndarray, step: Transition) -> None:
        """Takes in a step, and writes the last observations of those who wait into it."""
        after = step.obs_batch
        if not self._any and (after.present | step.terminated[:, None]).all():
            return
        waiting = (before.present | (self.waited > 0)) & ~after.present & ~step.terminated[:, None]
        self.waited, self._any = (self.waited + 1) * waiting, bool(waiting.any())
        self.last_action = np.where(before.present[..., None], actions, self.last_action).astype(np.float32)
        held = waiting & ~after.cut
        after.obs[held], after.pixels[held] = before.obs[held], before.pixels[held]

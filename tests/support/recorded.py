"""An env whose task and needs can change between launches."""

import os

from marl.envs.games import CueMatching


class Prized(CueMatching):
    """Pays `prize` at every step. It can insist on a variable and a URL, or quote them in an error."""

    def __init__(self, prize=1.0, url=None, needs=None, quotes=False):
        super().__init__()
        self.prize, self.url, self.quotes = prize, url, quotes
        if needs:  # backwards, so that the settings do not hold them
            assert [os.environ["HF_TOKEN"], url] == [each[::-1] if each else None for each in needs]

    def step(self, actions):
        if self.quotes:
            raise RuntimeError(f"{self.url} refused {os.environ['HF_TOKEN']}")
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.prize), *rest

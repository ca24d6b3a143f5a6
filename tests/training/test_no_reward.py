from pathlib import Path

import pytest
from harness import events, marl_here, trainer_for

from marl.envs.games import CueMatching
from marl.training import loop


class Unpaid(CueMatching):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, dict.fromkeys(rewards, 0.0), *rest


@pytest.mark.parametrize(("env", "count"), [(Unpaid, 1), (CueMatching, 0)])
def test_a_run_says_once_that_no_reward_has_come_yet(env, count, monkeypatch):
    monkeypatch.setattr(loop, "QUIET_STEPS", 100)
    with trainer_for("ppo", env, train_batch_size_per_learner=64, num_epochs=1) as trainer:
        for _ in range(4):
            trainer.training_step()
    assert len(events("no_reward")) == count


def test_a_short_run_says_so_at_its_end():
    Path("unpaid.py").write_text(
        "from marl.envs.games import TwoStep\n"
        "class Unpaid(TwoStep):\n"
        "    def step(self, actions):\n"
        "        seen, rewards, *rest = super().step(actions)\n"
        "        return seen, dict.fromkeys(rewards, 0), *rest\n"
    )
    Path("a.yaml").write_text("{algorithm: ppo, env: 'unpaid:Unpaid', seed: 0, stop: {env_steps: 100}}")
    marl_here("train", "a.yaml", "num_epochs=1", "final_evaluation_episodes=0")
    (log,) = Path("runs").glob("*/events.jsonl")
    assert "No reward has arrived in" in log.read_text()

"""Default settings reach best play, and hold it to a run's end. benchmarks/stability.py has the long form."""

import pytest
import small_games as games
import torch
from harness import built, config_for, greedy_return


def last_returns(algorithm, game, steps, **settings):
    config = config_for(algorithm, game, num_envs_per_env_runner=8, evaluation_duration=16, **settings)
    with built(config) as trained:
        while trained.env_steps < steps - 2000:
            trained.train()
        return [trained.train() and greedy_return(trained) for _ in range(2)]


@pytest.mark.parametrize(
    ("algorithm", "game", "steps"),
    [
        ("qmix", games.Cues, 10_000),  # cut, with no clock in view
        pytest.param("qmix", games.Turns, 6000, marks=pytest.mark.slow),
        pytest.param("dqn", games.Turns, 6000, marks=pytest.mark.slow),
        ("vdn", games.Survival, 6000),
        ("dqn", games.Survival, 5000),
        ("mappo", games.Survival, 8000),
        ("mappo", games.Roles, 10_000),
        ("mappo", games.Pointing, 14_000),
        pytest.param("masac", games.Masked, 3000, marks=pytest.mark.slow),
        pytest.param("masac", games.Turns, 4000, marks=pytest.mark.slow),
        pytest.param("masac", games.Pointing, 4000, marks=pytest.mark.slow),
    ],
)
def test_a_run_ends_at_best_play(algorithm, game, steps):
    assert min(last_returns(algorithm, game, steps)) > game.best - 0.05 * abs(game.best)  # chance: below 60%


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 12_000), ("dqn", 6000)])
def test_death_does_not_look_better_to_one_who_then_sees_no_clock(algorithm, steps):
    returns = last_returns(algorithm, games.Survival, steps, env_config={"clock": True}, seed=1)
    assert min(returns) > 2.95  # dying earns 2.6 at most


class LongTurns(games.Turns):
    """An answer is paid 20 steps later, which is longer than a fragment or a sequence."""

    steps, best = 21, 1

    def deal(self):
        self.agents = [self.possible_agents[self.time > 0]]
        games.Game.deal(self)

    def pay(self, actions):
        self.owed |= zip(actions, self.hits(actions), strict=True)
        return dict.fromkeys(self.possible_agents, float(self.time == 20 and self.owed["agent_0"]))


@pytest.mark.parametrize(("algorithm", "steps"), [("qmix", 14_000), ("ppo", 16_000)])
@pytest.mark.slow
def test_credit_crosses_a_long_absence(algorithm, steps):
    assert min(last_returns(algorithm, LongTurns, steps, env_config={"cut": False})) == 1  # chance: 0.5


@pytest.mark.slow
def test_a_cue_is_remembered_for_40_steps():
    # Whether the GRU tells all four cues apart is partly luck, so the learner is held fixed.
    learner = {"gamma": 0.8, "mixer_skip": False, "advantage_learning": 0.8, "advantage_clip": None}
    returns = last_returns("qmix", games.LongRecall, 10_000, recurrent=True, **learner)
    assert min(returns) > 0.95  # chance: 0.25


class Units(games.Game):
    def __init__(self, offset, unit, wage):
        super().__init__()
        self.offset, self.unit, self.wage = offset, unit, wage

    def observe(self, agents):
        return {agent: self.offset + self.unit * row for agent, row in super().observe(agents).items()}

    def pay(self, actions):
        return self.wage * super().pay(actions)


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 6000), ("vdn", 4000)])
@pytest.mark.parametrize(("offset", "unit", "wage"), [(0, 1e-24, 1e24), (0, 1e24, 1e-24), (47, 1e-4, 1e-7)])
def test_units_do_not_matter(algorithm, steps, offset, unit, wage):
    units = {"offset": offset, "unit": unit, "wage": wage}
    assert min(last_returns(algorithm, Units, steps, env_config=units)) > 4.75 * wage


class Unpaid(games.Game):
    def pay(self, actions):
        return 0.0


def test_the_skip_connection_holds_the_agents_values_together_until_a_reward_arrives():
    def largest_gap(skip):
        settings = {"num_envs_per_env_runner": 8, "min_sample_timesteps_per_iteration": 4000}
        with built(config_for("qmix", Unpaid, mixer_skip=skip, **settings)) as trained:
            trained.train()
            network = trained.get_module("default_policy").actor.network
        cues = torch.eye(5)[:4, None].expand(4, 2, 5)
        values = network({"obs": cues, "pixels": cues[..., :0], "present": cues[..., 0] >= 0})
        return (values.amax(-1) - values.amin(-1)).mean()

    assert largest_gap(skip=True) < largest_gap(skip=False) / 2

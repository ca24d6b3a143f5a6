"""Two groups play each other. Against `next_cue`, random play earns -5 of 10."""

import json
import shutil

import pytest
from fakes import Duel, next_cue
from harness import built, command, config_for, greedy_return, learn

import marl
from marl.algorithms import QMIX
from marl.errors import ConfigError, EnvError

SIDES = {"groups": {"seeker": ["agent_0"], "hider": ["agent_1"]}, "num_envs_per_env_runner": 8}


def duel(algorithm, **settings):
    return built(config_for(algorithm, "fakes:Duel", **SIDES, **settings))


def test_each_group_has_its_own_mixer_and_its_own_return():
    with duel("qmix") as trained:
        returns, weights = trained.train()["env_runners"]["module_episode_returns_mean"], trained.get_state()
    seeker, hider = weights["learner_group"]["learner"]["rl_module"].values()
    assert (seeker["objective.mixer.from_state.weight"] != hider["objective.mixer.from_state.weight"]).any()
    assert returns["seeker"] == -returns["hider"] < 0


@pytest.mark.slow
def test_a_script_then_a_saved_policy_plays_a_group():
    with duel("ppo", fixed_groups={"hider": {"script": "fakes:next_cue"}}, recurrent=True) as trained:
        learn(trained, goal=9.5)
        assert list(trained.get_weights()) == ["seeker"]
        trained.save_to_path("seeker")
    observations, _ = Duel().reset(seed=0)
    assert marl.load_policy("seeker").act(observations) == {"agent_0": next_cue(observations, {})["agent_0"]}

    # The seeker's policy plays the other side, and a new seeker finds it out.
    with duel("qmix", fixed_groups={"hider": {"policy": "seeker"}}, num_env_runners=1) as trained:
        learn(trained, goal=9.5)
        trained.save_to_path("second")
    shutil.rmtree("seeker")
    assert marl.load_policy("second").act(observations) == next_cue(observations, {})
    again = QMIX.from_checkpoint("second", num_env_runners=0)
    try:
        assert greedy_return(again) > 9
    finally:
        again.stop()
    scores = json.loads(command("eval", "second", "num_env_runners=0", "--json").stdout)
    assert scores["group_returns"]["hider"] < -9 and scores["baselines"]["random"]["episode_return"] < -3


def test_a_script_may_be_a_class_that_remembers_its_episode():
    counts = []

    class Counting:
        def reset(self):
            self.steps = 0

        def act(self, observations, infos):
            self.steps += 1
            counts.append(self.steps)
            return dict.fromkeys(observations, 0)

    with duel("ppo", fixed_groups={"hider": {"script": Counting}}) as trained:
        trained.env_runner.sample(num_timesteps=160)
    assert counts == [step for step in range(1, 11) for _ in range(8)] * 2


def test_a_random_group_cannot_be_found_out():
    with duel("ppo", fixed_groups={"hider": "random"}, evaluation_duration=100) as trained:
        assert greedy_return(trained) == pytest.approx(-5, abs=1)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"hidder": "random"}, "The groups are: seeker, hider"),
        ({"hider": "random", "seeker": "random"}, "nothing would learn"),
        ({"hider": "runs/first"}, r"\{policy: RUN\}"),
        ({"hider": {"policy": "nowhere"}}, "does not exist"),
        ({"hider": {"policy": "three"}}, "other agents or spaces"),
        ({"hider": {"policy": "three", "group": "x"}}, "one of: default_policy"),
        ({"hider": {"script": "fakes:next_clue"}}, "Did you mean 'next_cue'"),
    ],
)
def test_bad_fixed_groups_are_refused(fixed, message):
    with built(config_for("ppo")) as other:
        other.save_to_path("three")
    with pytest.raises(ConfigError, match=message), duel("ppo", fixed_groups=fixed):
        pass


def test_a_script_that_forgets_an_agent_is_named():
    fixed = {"hider": {"script": lambda observations, infos: 0}}
    failing = pytest.raises(EnvError, match=r"'hider'.*'agent_1'")
    with duel("ppo", fixed_groups=fixed, max_restarts=1) as trained, failing:
        trained.train()


class Rivals(Duel):
    """Each wins 1 from the other by naming its own cue."""

    _deal = Duel.__base__._deal

    def step(self, actions):
        first, second = (actions[agent] == cue for agent, cue in zip(self.agents, self._cues, strict=True))
        observations, _, over, cut, _ = super().step(actions)
        infos = {"agent_0": {"metrics": {"right": (int(first) + int(second)) / 2}}}
        return (
            observations,
            {"agent_0": int(first) - int(second), "agent_1": int(second) - int(first)},
            over,
            cut,
            infos,
        )


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "mappo"])
def test_rivals_in_one_group_learn_from_individual_rewards(algorithm, caplog):
    with built(config_for(algorithm, Rivals, individual_rewards=True, num_envs_per_env_runner=8)) as trained:
        while trained.evaluate()["env_runners"]["metrics"]["right"] < 0.95:  # random play is right 0.25
            assert trained.train()["num_env_steps_sampled_lifetime"] < 20_000
    assert "cancel out" not in caplog.text

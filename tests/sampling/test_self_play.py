from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from harness import built, config_for, group_of, lines, marl_says

from marl.config.algorithm_settings import PPOSettings
from marl.config.experiment import check_experiment
from marl.config.self_play import SelfPlay
from marl.envs.specs.groups import Agent, agent_names, form_team
from marl.errors import ConfigError
from marl.experiments.matches import play_match
from marl.runs.checkpoint import Checkpoint
from marl.sampling.opponents import PastWeights
from marl.sampling.rollout import Episode
from marl.sampling.rollout_buffer import stitched
from marl.training.opponent_pool import OpponentPool

WEIGHTS = {"red": {}, "blue": {}}


def game(margin, **past):
    return Episode("", 0, group_returns={"red": margin, "blue": -margin}, past_groups=past)


@pytest.mark.parametrize(
    ("ids", "sides"),
    [
        (["adversary_0", "adversary_1", "agent_0"], {"adversary": [0, 1], "agent": [2]}),
        (["player_0", "player_1"], {"player_0": [0], "player_1": [1]}),
        (["red1", "blue1", "red10"], {"red": [0, 2], "blue": [1]}),
        (["white", "black"], {"white": [0], "black": [1]}),
        ([0, 1], {"0": [0], "1": [1]}),
    ],
)
def test_sides_go_by_name(ids, sides):
    like = group_of(spaces.Discrete(2)).agents[0]
    agents = [Agent(name, like.observation, like.actions) for name in agent_names(ids)]
    assert form_team(agents, None, like.observation, opposed=True).members == sides


def test_versions_that_still_win_are_met_most_and_kept():
    pool = OpponentPool(SelfPlay(pool_size=4, snapshot_every=10), list(WEIGHTS), seed=0)
    for steps in (0, 10, 20, 30):
        pool.offer(WEIGHTS, steps)
    for _ in range(200):
        for version in (0, 10, 20, 30):
            pool.record(game(-1 if version == 10 else 1, blue=version))
    met = Counter(pool.offer(WEIGHTS, 31)["red"].id for _ in range(500))
    assert met[10] > 450 and len(met) == 4
    assert list(pool.offer(WEIGHTS, 40)["red"].weights) == ["blue"]
    assert list(pool.get_state()["versions"]) == ["0", "10", "30", "40"]


def test_three_wins_in_four_are_191_points():
    pool = OpponentPool(SelfPlay(), list(WEIGHTS), seed=0)
    pool.offer(WEIGHTS, 0)
    for number in range(2000):
        pool.record(game(1 if number % 4 else -1, blue=0))
    state = pool.get_state()
    assert state["ratings"]["red"] - state["versions"]["0"]["ratings"]["blue"] == pytest.approx(191, abs=8)


@pytest.mark.parametrize("recurrent", [False, True])
def test_past_policies_play_and_their_rows_are_not_learned_from(recurrent):
    config = config_for("ppo", "lab:Pennies", self_play=True, num_envs_per_env_runner=8, recurrent=recurrent)
    with built(config) as trained:
        runner, sure = trained.env_runner, {}
        for side in (0, 1):  # weights that always show this side
            sure[side] = runner.module.get_state()
            for weights in sure[side].values():
                weights["actor.network.head.bias"][side] = 100
        offers = {
            me: PastWeights(7, {you: sure[1][you]})
            for me, you in [("matcher", "other"), ("other", "matcher")]
        }
        runner.set_state({"rl_module": sure[0], "opponents": offers})
        rollout = stitched([runner.sample(num_timesteps=8 * steps)[0] for steps in (31, 29)])
    kinds = Counter((*each.past_groups, each.group_returns["matcher"]) for each in rollout.episodes)
    assert kinds.keys() == {(3,), ("matcher", -3), ("other", -3)} and 60 < kinds[3,] < 100
    for group, stream in rollout.streams.items():
        acted, time = stream["acted"][:, 0], stream["obs"][:, 0].argmax(1)
        assert acted.sum() == 3 * (160 - kinds[group, -3]) and not stream["action"][acted].any()
        assert np.array_equal(time[1:][acted[:-1]], time[acted] + 1)


@pytest.mark.parametrize(
    "more", [["algorithm=ppo"], ["algorithm=dqn", "sampling=async", "training_intensity=1"]]
)
def test_the_pool_is_checkpointed_and_best_goes_by_rating(more):
    Path("mine.yaml").write_text(
        "env: lab:Pennies\nself_play: {snapshot_every: 500}\nnum_envs_per_env_runner: 4"
    )
    marl_says("train", "mine.yaml", *more, "stop.env_steps=2000", "checkpoint_every_s=0.001", "--out", "run")
    before = Checkpoint("run").read("training")["self_play"]["versions"]
    marl_says("resume", "run", "stop.env_steps=3000")
    after, rows = Checkpoint("run").read("training")["self_play"]["versions"], lines("run/metrics.jsonl")
    assert 2 < len(before) < len(after) == rows[-1]["past_versions"]
    for id, version in before.items():
        for name, weights in version["weights"]["other"].items():
            assert np.array_equal(weights, after[id]["weights"]["other"][name])
    assert rows[-1]["learners"]["other"]["gamma"] == 0.99  # though episodes have 3 steps
    assert Checkpoint("run/best").manifest["run"]["score"] == max(row["rating"] for row in rows)


@pytest.mark.slow
def test_connect_four_is_learned_from_both_seats_and_runs_meet():
    Path("mine.yaml").write_text(
        "algorithm: ppo\nenv: pettingzoo.classic.connect_four_v3:raw_env\nself_play: true"
    )
    for name, steps in (("early", 1), ("late", 16_000)):
        marl_says(
            "train",
            "mine.yaml",
            "seed=0",
            "num_envs_per_env_runner=16",
            f"stop.env_steps={steps}",
            "--out",
            name,
        )
    seats = play_match(Path("late"), "random", [], 100)["seats"]
    assert seats["player_0"]["won"] > 75 and seats["player_1"]["won"] > 65  # random play wins 56 and 44
    there, back = (
        play_match(Path(one), other, [], 2)["seats"] for one, other in (("late", "early"), ("early", "late"))
    )
    assert there["player_0"]["won"] == back["player_1"]["lost"] and not there["player_0"]["varied"]
    assert "repeating one game" in marl_says("eval", "late", "--against", "early", "--episodes", 2)


def test_partners_are_told_from_opponents(caplog):
    pool = OpponentPool(SelfPlay(), list(WEIGHTS), seed=0)
    for paid in (0, 1):
        assert not caplog.text
        for _ in range(150):
            pool.record(Episode("", 0, group_returns={"red": paid, "blue": paid}))
    assert caplog.text.count("self_play is for opponents") == 1


def test_a_group_that_never_learned_stays_as_it_was_in_a_match():
    Path("mine.yaml").write_text("algorithm: ppo\nenv: cue-matching\nself_play: true\nstop: {env_steps: 1}")
    marl_says("train", "mine.yaml", "fixed_groups.agent_2=random", "--out", "run")
    assert list(play_match(Path("run"), "run", [], 2)["seats"]) == ["agent_0", "agent_1"]
    assert "Give one" in marl_says("eval", "run", "--against", "run", "fixed_groups.agent_1=random", status=2)


def test_one_side_is_refused():
    with pytest.raises(ConfigError, match="self_play needs two or more groups"):
        config_for("ppo", self_play=True, groups={"all": ["agent_*"]}).build_algo()


def test_self_play_has_defaults_of_its_own_which_yield_to_given_values():
    def chosen(settings):
        return settings.num_epochs, settings.lambda_, settings.entropy_bonus(), settings.network.fcnet_hiddens

    config = config_for("ppo")
    assert chosen(config.settings()) == (6, 0.9, 0.01, [64, 64]) and config.num_epochs == 6
    assert config.gamma == config.settings().gamma == 0.99
    config.training(self_play=True, model_config={"fcnet_activation": "relu"})
    from_file = check_experiment("", {"algorithm": "ppo", "env": "cue-matching", "self_play": True})
    for each in (config, type(config)().update_from_dict(config.to_dict())):
        assert chosen(each.settings()) == chosen(from_file.settings) == (2, 0.6, 0.15, [256, 128])
    assert config.settings().gamma == 0.99
    assert config.num_epochs == 2 and config.settings().entropy_bonus(discrete=False) == 0.01
    config.training(num_epochs=6, lambda_=0.9, entropy_coeff=0.01, model_config={"fcnet_hiddens": [64, 64]})
    assert chosen(config.settings()) == (6, 0.9, 0.01, [64, 64])


def test_an_own_algorithms_defaults_hold_under_self_play():
    class Own(PPOSettings):
        gamma: float = 0.5

    settings = Own.check({"self_play": True})
    assert (settings.gamma, settings.num_epochs) == (0.5, 2)


def test_a_mapping_for_a_number_is_refused_by_name_under_self_play():
    with pytest.raises(ConfigError, match="num_epochs cannot be"):
        PPOSettings.check({"self_play": True, "num_epochs": {"first": 2}})

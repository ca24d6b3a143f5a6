import pytest
from harness import built, config_for, events, troubled

from marl.errors import EnvError

SPOTTING = {"env": "fakes:Spotting", "num_envs_per_env_runner": 8, "lr": 3e-3, "auxiliary_loss_coeff": 1}


@pytest.mark.parametrize(
    ("algorithm", "loss", "threshold", "settings"),
    [
        ("ppo", "mixture", -0.85, {"recurrent": True}),
        pytest.param("vdn", "squared", 0.3, {"share_weights": False}, marks=pytest.mark.slow),
    ],
)
def test_with_no_reward_the_actor_learns_to_predict_what_the_env_feeds(algorithm, loss, threshold, settings):
    env_config = {"pay": 0.0, "things": 1, "targets": {"answer": {"size": 4, "loss": loss}}}
    with built(config_for(algorithm, env_config=env_config, **SPOTTING, **settings)) as trained:
        losses = [trained.train()["learners"]["default_policy"]["auxiliary_answer"] for _ in range(6)]
        saved, before = (
            trained.save_to_path("saved"),
            trained.get_state()["learner_group"]["learner"]["rl_module"],
        )
        trained.train()
        trained.restore_from_path(saved)
        after = trained.get_state()["learner_group"]["learner"]["rl_module"]
    # Blind to the observation, the squared error is 1. A mixture then reaches -0.73 at best..
    assert losses[-1] < threshold, losses
    key = "objective.auxiliary.layers.0.weight"
    assert (before["default_policy"][key] == after["default_policy"][key]).all()


def test_a_target_of_the_wrong_size_costs_its_episode_and_an_undeclared_one_is_refused():
    feed = "results[-1]['agent_0'] = {'targets': %s}"
    declaring = {"env": "troubles:Declaring"}
    with troubled(["step == 3", feed % "{'place': [1, 2, 3]}"], **declaring) as trained:
        assert trained.train()["events"] == {"quarantine": 1}
    assert "The target 'place' has shape (3,); it must be (2,)" in events()[0]["message"]
    refusal = pytest.raises(EnvError, match=r"do not declare 'plaec'. Did you mean 'place'")
    with (
        troubled(["step == 3", feed % "{'plaec': 1}"], env_config={"always": True}, **declaring) as trained,
        refusal,
    ):
        trained.train()

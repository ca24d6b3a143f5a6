import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, play

from marl.envs import BatchedEnv, Observation, Step
from marl.errors import ConfigError

IMAGE = spaces.Box(0, 255, (8, 12, 3), np.uint8)


def showing(space, *values):
    return lambda: Scripted([{"a": (value,)} for value in values], {"a": space}, possible=["a"])


def test_a_stack_begins_full_waits_for_the_absent_and_forgets_the_last_episode():
    script = [{"a": ([1],)}, {"a": ([2],), "b": ([7],)}, {"b": ([8],)}, {"a": ([3],), "b": ([9],)}]
    with batch_of(lambda: Scripted(script, possible="ab"), frame_stack=3) as batch:
        batch.workers[0].env.step = _paying_all(batch.workers[0].env.step)
        for _ in range(2):
            first, steps = play(batch, 3)
            assert first.obs.tolist() == [[[1, 1, 1], [0, 0, 0]]]
            assert steps[0].obs_batch.obs.tolist() == [[[1, 1, 2], [7, 7, 7]]]
            assert steps[2].obs_batch.obs.tolist() == [[[1, 2, 3], [7, 8, 9]]]


def _paying_all(step):
    def paying(actions):
        seen, _, *rest = step(actions)
        return seen, 0, *rest

    return paying


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("channels", [1, 6])
def test_images_are_averaged_down_and_stacked_beside_the_rest(axes, channels):
    small = np.random.default_rng(0).integers(200, size=(4, 6, channels), dtype=np.uint8)
    large = small.repeat(2, 0).repeat(2, 1) + np.uint8([0, 2] * 6)[:, None]
    large, small = large.transpose(axes), (small + 1).transpose(axes)
    space = spaces.Dict(camera=spaces.Box(0, 255, large.shape, np.uint8), mode=spaces.Discrete(2))
    make = showing(space, {"camera": 0 * large, "mode": 0}, {"camera": large, "mode": 1})
    with batch_of(make, image_size=[4, 6], frame_stack=2) as batch:
        obs_batch = play(batch, 1)[1][0].obs_batch
    assert np.array_equal(obs_batch.pixels.reshape(2, *small.shape), [0 * small, small])
    assert obs_batch.obs.ravel().tolist() == [1, 0, 0, 1]


def test_a_batched_env_is_resized_and_stacked_but_its_baselines_see_its_own_frames():
    class Fading(BatchedEnv):
        num_envs, possible_agents, observation_space, action_space = 2, ("a",), IMAGE, spaces.Discrete(99)

        def reset(self, indices, seeds):
            return Observation(np.ones((len(indices), 1, *IMAGE.shape), np.uint8))

        def step(self, actions):
            frames = self.reset([0, 1], []).obs * actions.astype(np.uint8).reshape(2, 1, 1, 1, 1)
            return Step(Observation(frames), np.zeros(2), np.zeros(2, bool), np.zeros(2, bool))

        def baselines(self):
            return {"width": lambda seen: np.full((2, 1), seen.obs.shape[3])}

    with batch_of(Fading, 2, image_size=[4, 4], frame_stack=2) as batch:
        play(batch, 0)
        batch.send_baseline(batch.all_envs, "width")
        _, step = batch.recv("all")
    assert step.obs_batch.pixels.tolist() == [[[1] * 48 + [12] * 48]] * 2


@pytest.mark.parametrize("stack", [False, True])
def test_a_sequence_is_padded_and_marks_its_real_rows(stack):
    space = spaces.Sequence(spaces.Dict(at=spaces.Box(0, 9, (1,)), kind=spaces.Discrete(2)), stack=stack)
    two = {"at": np.array([[0], [5]]), "kind": np.array([1, 0])}
    value = two if stack else tuple({key: each[row] for key, each in two.items()} for row in range(2))
    with batch_of(showing(space, value), max_observed_rows=3) as batch:
        assert play(batch, 0)[0].obs.reshape(3, 4).tolist() == [[0, 0, 1, 1], [5, 1, 0, 1], [0, 0, 0, 0]]
    with (
        batch_of(showing(space, value), max_observed_rows=1) as batch,
        pytest.raises(ConfigError, match="2 rows, but max_observed_rows is 1"),
    ):
        play(batch, 0)


@pytest.mark.parametrize(
    ("value", "bad"), [([np.inf, 0], False), ([-np.inf, 0], True), ([0, np.inf], True), ([np.nan, 0], True)]
)
def test_an_infinity_passes_only_where_the_space_allows_it(value, bad):
    space = spaces.Box(0, np.float32([np.inf, 1]))
    with batch_of(showing(space, value), frame_stack=2) as batch:
        assert bool(batch.non_finite(play(batch, 0)[0], np.array([0]), np.zeros((1, 1)))) == bad


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Graph(spaces.Box(0, 1, (1,)), None), {}, "nodes as a Sequence.*attention_dim"),
        (spaces.Dict(order=spaces.Text(5)), {}, "Leave it out.*embedding"),
        (spaces.Box(0, 1, (8, 8)), {"image_size": [4, 4]}, "no uint8 image.*conv_grids"),
        (IMAGE, {"conv_grids": True}, "conv_grids is set"),
        (IMAGE, {"max_agents": 4}, "spaces are lists"),
    ],
)
def test_what_cannot_be_done_says_what_to_do(space, options, message):
    with pytest.raises(ConfigError, match=message), batch_of(showing(space, None), **options):
        pass

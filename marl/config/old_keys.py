"""The config keys of Ray 1.x, up to 1.13, and what each becomes in marl. A dotted key is a nested one."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from marl.errors import nearest
from marl.schema.section import CLOSE_SPELLING, Keys, Section

# Old keys that were only renamed.
ALIASES = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "lambda": "lambda_",
}
# Every old key that is accepted, and its setting. old_values.py converts values whose form has changed.
COUNTERPARTS = ALIASES | {
    "num_gpus": "num_gpus_per_learner",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "horizon": "max_episode_steps",
    "observation_filter": "normalize_observations",
    "multiagent": "groups",
    "train_batch_size": "train_batch_size_per_learner",
    "sgd_minibatch_size": "minibatch_size",
    "num_sgd_iter": "num_epochs",
    "lr_schedule": "lr",
    "entropy_coeff_schedule": "entropy_coeff",
    "grad_norm_clipping": "grad_clip",
    "exploration_config": "epsilon",
    "buffer_size": "replay_capacity",
    "replay_buffer_config.capacity": "replay_capacity",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "replay_buffer_config.learning_starts": "num_steps_sampled_before_learning_starts",
    "replay_sequence_length": "sequence_length",
    "replay_buffer_config.replay_sequence_length": "sequence_length",
    "model.max_seq_len": "sequence_length",
    "model.fcnet_hiddens": "model_config.fcnet_hiddens",
    "model.fcnet_activation": "model_config.fcnet_activation",
    "model.conv_filters": "model_config.conv_filters",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_iter_time_s": "min_time_s_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "evaluation_num_episodes": "evaluation_duration",
}
SECTIONS = ("model", "replay_buffer_config")  # whose keys are looked up one by one
OLD_STOPS = {"timesteps_total": "env_steps", "time_total_s": "seconds"}


class Unmatched(NamedTuple):
    """An old key with no counterpart: what to do instead, and the values that match marl's behaviour."""

    hint: str
    taken: tuple[object, ...] = ()


def _each(keys: str, hint: str, *taken: object) -> dict[str, Unmatched]:
    return dict.fromkeys(keys.split(), Unmatched(hint, taken))


_TORCH = "marl runs on torch alone."
_ENDS = "An episode that ends is reset. Values are bootstrapped after a truncation, not after a termination."
_BOX = "Box actions are always scaled to their bounds, and clipped."
_GAE = "Advantages are always GAE, from a critic. With `lambda_: 1` they are plain returns less the value."
_UNIFORM = "Replay is always uniform."
_PLAIN_Q = "Q-learning here is neither distributional nor noisy."
_ONLINE = "Only training reads and writes recordings: set it at the top level."
_ENCODER = "Use 'model_config.encoder' for a network of your own."
_LAYERS = "Use 'model_config.fcnet_hiddens' for all the hidden layers."
_GRU = "Use 'recurrent', which is a GRU as wide as the last of model_config.fcnet_hiddens."
_RESTARTS = "Use 'max_restarts': failed envs and runners are replaced that many times in a row."
UNMATCHED = {
    **_each("framework", _TORCH, "torch"),
    **_each("eager_tracing", _TORCH, False),
    **_each("eager_max_retraces tf_session_args local_tf_session_args", _TORCH),
    **_each("batch_mode", "Sampling pauses mid-episode, and continues from there.", "truncate_episodes"),
    **_each("soft_horizon no_done_at_end", _ENDS, False),
    **_each("explore", "Training always explores. For evaluation, use 'evaluation_config.explore'.", True),
    **_each("create_env_on_driver", "Envs are built only where they are stepped.", False),
    **_each("remote_worker_envs", "Use 'env_stepping' to step envs side by side.", False),
    **_each("sample_async", "Set 'sampling' to async.", False),
    **_each("remote_env_batch_wait_ms", "Use 'env_stepping' to step envs side by side.", 0),
    **_each("observation_space action_space", "Spaces are read from the env.", None),
    **_each("observation_fn", "Wrap the env. Its state() reaches the mixer and MAPPO's critic.", None),
    **_each("disable_env_checking", "RLlib's check never runs. Use `marl check` to test an env.", True),
    **_each("render_env record_env monitor", "`marl eval RUN --video FILE` records an episode.", False),
    **_each("clip_rewards", "Rewards are never clipped. 'normalize_rewards' scales them.", None, False),
    **_each("normalize_actions", _BOX, True),
    **_each("clip_actions", _BOX, True, False),  # False left the clipping to normalize_actions
    **_each("synchronize_filters", "All runners share the learner's statistics.", True),
    **_each("compress_observations", "Observations are not compressed; images stay uint8.", False),
    **_each("preprocessor_pref model.custom_preprocessor", "Use 'resize_images', or wrap the env.", None),
    **_each("ignore_worker_failures recreate_failed_workers", _RESTARTS, True),
    **_each("restart_failed_env_runners restart_failed_sub_environments", _RESTARTS),
    **_each("max_num_env_runner_restarts", _RESTARTS),
    **_each("sample_timeout_s", "Use 'step_timeout_s'."),
    **_each("collect_metrics_timeout metrics_episode_collection_timeout_s", "Use 'step_timeout_s'."),
    **_each("extra_python_environs_for_worker", "Use 'env_vars'.", {}),
    **_each("extra_python_environs_for_driver", "Set them before launch, or for envs in 'env_vars'.", {}),
    **_each("custom_resources_per_worker", "Runners reserve CPUs and GPUs only.", {}),
    **_each("_fake_gpus", "Use 'simulated_gpus'.", False),
    **_each("local_mode", "Use 'local'."),
    **_each("log_level", "--verbose shows Ray's own messages.", "WARN"),
    **_each("log_sys_usage", "Results have `time_split` instead.", False),
    **_each("evaluation_parallel_to_training", "Evaluation runs between iterations.", False),
    **_each("always_attach_evaluation_results", "`evaluation_interval: 1` has them in every result.", False),
    **_each(
        "min_train_timesteps_per_reporting min_train_timesteps_per_iteration",
        "An iteration is measured in sampled steps, by 'min_sample_timesteps_per_iteration'.",
        None,
        0,
    ),
    **_each("input", _ONLINE, "sampler"),
    **_each("output", _ONLINE, None),
    **_each("policies policy_mapping_fn", "Use 'groups' to say which agents share a policy."),
    **_each("policies_to_train", "Use 'fixed_groups' for those that do not learn."),
    **_each("learning_rate", "Use 'lr'."),
    **_each("simple_optimizer", "A learner uses one device.", True),
    **_each("_disable_execution_plan_api", "There are no execution plans.", True),
    **_each("optimizer", "The optimiser is Adam. For RMSprop in Q-learning, use 'opt_type'.", {}),
    **_each("optim_alpha optim_eps", "In Q-learning, `opt_type: rmsprop` has PyMARL's values of both."),
    **_each("adam_epsilon", "It is always 1e-8 in Q-learning, and 1e-5 in PPO."),
    **_each("use_critic use_gae", _GAE, True),
    **_each("kl_coeff", "The loss has no KL term; 'clip_param' bounds an update.", 0),
    **_each("kl_target", "The loss has no KL term; 'clip_param' bounds an update."),
    **_each("vf_clip_param", "Use 'clip_value_loss', whose range is 'clip_param'.", math.inf),
    **_each("shuffle_sequences", "Minibatches are always shuffled.", True),
    **_each("vf_share_layers model.vf_share_layers", "The critic is a network of its own.", False),
    **_each("prioritized_replay replay_buffer_config.prioritized_replay", _UNIFORM, False),
    **_each("worker_side_prioritization", _UNIFORM, False),
    **_each("prioritized_replay_alpha replay_buffer_config.prioritized_replay_alpha", _UNIFORM, 0),
    **_each("prioritized_replay_beta replay_buffer_config.prioritized_replay_beta", _UNIFORM),
    **_each("prioritized_replay_eps replay_buffer_config.prioritized_replay_eps", _UNIFORM),
    **_each("final_prioritized_replay_beta prioritized_replay_beta_annealing_timesteps", _UNIFORM),
    **_each(
        "replay_buffer_config.type", _UNIFORM, "ReplayBuffer", "SimpleReplayBuffer", "MultiAgentReplayBuffer"
    ),
    **_each("replay_buffer_config._enable_replay_buffer_api", "There is one kind of replay.", True),
    **_each("store_buffer_in_checkpoints", "A checkpoint always holds the replay.", True),
    **_each("num_atoms", _PLAIN_Q, 1),
    **_each("noisy", _PLAIN_Q, False),
    **_each("v_min v_max sigma0", _PLAIN_Q),
    **_each("hiddens model.post_fcnet_hiddens", _LAYERS, []),
    **_each("model.use_lstm", _GRU, False),
    **_each("model.lstm_cell_size", _GRU),
    **_each("model.lstm_use_prev_action model.lstm_use_prev_reward", "Add it to the observation.", False),
    **_each("model.use_attention", "There is no attention over time. 'recurrent' gives a memory.", False),
    **_each("model.attention_dim", "That attended over time. model_config.attention_dim is over sets."),
    **_each("model.custom_model", _ENCODER, None),
    **_each("rl_module_spec _rl_module_spec", _ENCODER),
    **_each("model.custom_model_config", "Use 'model_config.encoder_config'.", {}),
    **_each("model.custom_action_dist", "The distribution follows from the action space.", None),
    **_each("model.conv_activation", "The CNN's activation is always relu.", "relu"),
    **_each("model.framestack", "Use 'frame_stack'.", False),
    **_each("model.num_framestacks", "Use 'frame_stack'."),
    **_each("model.dim", "Use 'resize_images', as [height, width]."),
    **_each("model.grayscale", "Images keep their channels.", False),
}


def is_old(key: str) -> bool:
    """Whether it is one of Ray 1.x's keys, with or without a counterpart."""
    return key in COUNTERPARTS or key in UNMATCHED or key in SECTIONS


def needs_translation(key: str, kind: type[Section]) -> bool:
    """Whether it is an old key that `kind` lacks. Old configs name a `mixer` for VDN too."""
    return (is_old(key) or key == "mixer") and key not in kind.fields()


def has_old_keys(paths: Iterable[Keys], kind: type[Section]) -> bool:
    """Whether settings with keys at these paths need translating."""
    evaluation: Any = kind.fields()["evaluation_config"].annotation
    for first, *inner in paths:
        if not inner and needs_translation(first, kind):
            return True
        if inner and first == "evaluation_config" and needs_translation(inner[0], evaluation):
            return True
        if inner and first == "stop" and inner[0] in OLD_STOPS:
            return True
    return False


def counterpart(key: str) -> str:
    """The dotted key of the setting that a key gives: its own, unless it is one of Ray 1.x's."""
    stops = {f"stop.{old}": f"stop.{new}" for old, new in OLD_STOPS.items()}
    return (COUNTERPARTS | stops).get(key, key)


def hint(key: str) -> str:
    """A sentence on what to use in place of an old key, or an empty string for any other key."""
    if key in COUNTERPARTS:
        return f" Use {COUNTERPARTS[key]!r}."
    return f" {UNMATCHED[key].hint}" if key in UNMATCHED else ""


class RLlibSection(Section):
    """Settings in RLlib's vocabulary, whose errors explain the keys of Ray 1.x."""

    @classmethod
    def hint(cls, key: str, prefix: str) -> str:
        if prefix.endswith("evaluation_config."):  # most counterparts have no place in there
            return super().hint(key, prefix)
        if prefix.endswith("model_config."):
            return hint(f"model.{key}") or super().hint(key, prefix)
        if key in SECTIONS:
            return f" Do not change it in place; pass it: config.training({key}={{...}})."
        if key in COUNTERPARTS and COUNTERPARTS[key].partition(".")[0] not in cls.fields():
            return " It belongs to another algorithm."
        old = [name for name in COUNTERPARTS if COUNTERPARTS[name].partition(".")[0] in cls.fields()]
        return hint(key) or nearest(key, [*cls.fields(), *old, *SECTIONS], CLOSE_SPELLING)

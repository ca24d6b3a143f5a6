env: stored_runs:Cues
seed: 3
num_envs_per_env_runner: 2
model_config:
  fcnet_hiddens: [6]
  conv_filters:
  - [2, 2, 2]
min_sample_timesteps_per_iteration: 128
stop: {env_steps: 128}
algorithm: ppo
env_config: {picture: float32}
train_batch_size_per_learner: 128
minibatch_size: 64
num_epochs: 2
sweep:
  grid:
    lr: [0.01]
import_folders: [/nonexistent]

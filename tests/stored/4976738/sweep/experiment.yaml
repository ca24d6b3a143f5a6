env: stored_runs:Cues
seed: 3
num_envs_per_env_runner: 2
model_config:
  fcnet_hiddens: [8]
  fcnet_activation: tanh
  conv_filters:
  - [4, 2, 2]
gamma: 0.5
min_sample_timesteps_per_iteration: 128
stop: {env_steps: 128}
algorithm: ppo
env_config: {picture: float32}
train_batch_size_per_learner: 128
minibatch_size: 64
num_epochs: 4
lr: 0.01
sweep:
  grid:
    lr: [0.01]
import_folders: [/nonexistent]

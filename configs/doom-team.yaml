# QMIX for two players in one ViZDoom game, seen through a pretrained ResNet. Needs marl-sim[doom].
algorithm: qmix
env: doom-team
env_config: {frames: true}
perception:
  model: hf:microsoft/resnet-18
  crop: [56, 68, 0, 160]  # the horizon; in a taller strip, pooling would drown a distant monster
  size: [12, 160]
  layer: stages.0  # an early stage is cheap, and keeps the positions that later ones discard
  pooling: [1, 20]
groups: {team: ["player_*"]}
num_env_runners: 2
num_envs_per_env_runner: 1
num_gpus_per_env_runner: auto
gamma: 0.95
metrics_num_episodes_for_smoothing: 20
stop: {env_steps: 60000, seconds: 1680}
final_evaluation_episodes: 10
seed: 0

# MAPPO runs four traffic lights in SUMO. Needs marl-sim[sumo].
algorithm: mappo
env: sumo-grid
env_stepping: processes  # libsumo runs one simulation per process
sampling: async
num_envs_per_env_runner: 4
# The other settings were tuned with these extras off.
robust_normalization: false
advantage_floor: 0
min_critic_width: 0
evaluation_config: {explore: false}
gamma: 0.9
metrics_num_episodes_for_smoothing: 8
stop: {env_steps: 40000, seconds: 1100}
final_evaluation_episodes: 20
seed: 0

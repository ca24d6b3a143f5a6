algorithm: qmix
env: smax
env_config: {map_name: 3m}
num_envs_per_env_runner: 16
stop: {env_steps: 30000}
final_evaluation_episodes: 100

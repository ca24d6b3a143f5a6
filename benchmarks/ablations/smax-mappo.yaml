algorithm: mappo
env: smax
env_config: {map_name: 3m}
num_envs_per_env_runner: 32
stop: {env_steps: 60000}
final_evaluation_episodes: 100

algorithm: mappo
env: mpe2.simple_spread_v4:parallel_env
num_envs_per_env_runner: 32
stop: {env_steps: 300000}
final_evaluation_episodes: 100

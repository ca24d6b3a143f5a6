algorithm: qmix
env: two-step
num_envs_per_env_runner: 8
epsilon: 1.0
stop: {env_steps: 8000}
final_evaluation_episodes: 4

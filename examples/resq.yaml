algorithm: qmix
mixer: resq:ResQ
env: resq:MatrixGame
epsilon: 1  # every pair is tried equally often
num_envs_per_env_runner: 8
stop: {env_steps: 4000}
final_evaluation_episodes: 8

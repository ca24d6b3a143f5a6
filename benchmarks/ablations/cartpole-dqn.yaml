algorithm: dqn
env: CartPole-v1
num_envs_per_env_runner: 16
stop: {env_steps: 50000}
final_evaluation_episodes: 32

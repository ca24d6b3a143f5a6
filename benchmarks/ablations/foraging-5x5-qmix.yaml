algorithm: qmix
env: lbforaging:Foraging-5x5-2p-1f-coop-v3
num_envs_per_env_runner: 32
stop: {env_steps: 40000}
final_evaluation_episodes: 100

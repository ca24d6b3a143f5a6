algorithm: qmix
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
num_envs_per_env_runner: 32
stop: {env_steps: 200000}
final_evaluation_episodes: 100

algorithm: mappo
env: lbforaging:Foraging-6x6-2p-2f-coop-v3
num_envs_per_env_runner: 32
stop: {env_steps: 120000}
final_evaluation_episodes: 100

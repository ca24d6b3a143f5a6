# MAPPO on level-based foraging, where two agents must lift together. Needs marl-sim[envs].
algorithm: mappo
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
team_reward: sum
num_envs_per_env_runner: 32
min_sample_timesteps_per_iteration: 10000
stop: {env_steps: 800000}
final_evaluation_episodes: 500
seed: 0

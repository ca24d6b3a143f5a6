# QMIX on a toy game with no simulator, to test a setup in seconds.
algorithm: qmix
env: cue-matching
num_envs_per_env_runner: 8
stop: {env_steps: 10000}
final_evaluation_episodes: 16
seed: 0

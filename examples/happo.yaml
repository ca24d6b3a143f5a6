algorithm: happo:HAPPO
env: cue-matching
num_envs_per_env_runner: 8
stop: {env_steps: 8000}
final_evaluation_episodes: 8

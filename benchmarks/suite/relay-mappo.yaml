algorithm: mappo
env: cue-matching
env_config: {relay: true}
communication: attention
num_envs_per_env_runner: 8
stop: {env_steps: 20000}

algorithm: qmix
env: smax
env_config: {map_name: 2s3z}
num_envs_per_env_runner: 32
stop: {env_steps: 200000}

algorithm: mappo
env: kitchen:Kitchen
num_envs_per_env_runner: 16
stop: {env_steps: 200000}

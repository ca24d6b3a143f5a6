algorithm: mappo
env: rware:rware-tiny-4ag-v2
num_envs_per_env_runner: 16
stop: {env_steps: 2000000}

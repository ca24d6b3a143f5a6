algorithm: mappo
env: lbforaging:Foraging-2s-10x10-3p-3f-v3
num_envs_per_env_runner: 32
stop: {env_steps: 1000000}

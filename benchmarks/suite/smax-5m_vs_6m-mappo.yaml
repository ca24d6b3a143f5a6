algorithm: mappo
env: smax
env_config: {map_name: 5m_vs_6m}
num_envs_per_env_runner: 32
stop: {env_steps: 2000000}

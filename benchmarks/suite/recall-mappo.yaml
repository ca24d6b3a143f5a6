algorithm: mappo
env: small_games:LongRecall
env_config: {cut: false}
recurrent: true
num_envs_per_env_runner: 8
stop: {env_steps: 100000}

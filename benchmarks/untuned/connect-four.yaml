algorithm: ppo
env: pettingzoo.classic.connect_four_v3:raw_env
self_play: true
num_envs_per_env_runner: 64
stop: {seconds: 1190}

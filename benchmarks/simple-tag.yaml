algorithm: dqn
env: mpe2.simple_tag_v4:parallel_env
self_play: true
num_envs_per_env_runner: 32
stop: {env_steps: 200000}

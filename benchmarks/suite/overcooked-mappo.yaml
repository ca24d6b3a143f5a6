algorithm: mappo
env: overcooked
env_config: {layout: cramped_room, image: false}
num_envs_per_env_runner: 16
stop: {env_steps: 200000}

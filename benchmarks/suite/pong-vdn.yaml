algorithm: vdn
env: pettingzoo.butterfly.cooperative_pong_v6:parallel_env
env_config: {render_mode: rgb_array}  # without it, every frame is black
resize_images: [35, 60]
num_envs_per_env_runner: 8
stop: {env_steps: 100000}

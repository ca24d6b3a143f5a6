algorithm: qmix
env: pettingzoo.butterfly.cooperative_pong_v6:parallel_env
resize_images: [35, 60]
recurrent: true
num_envs_per_env_runner: 8
stop: {env_steps: 100000}

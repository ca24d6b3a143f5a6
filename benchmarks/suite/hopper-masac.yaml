algorithm: masac
env: gymnasium_robotics:mamujoco_v1.parallel_env
env_config: {scenario: Hopper, agent_conf: 3x1}
num_envs_per_env_runner: 4
stop: {env_steps: 300000}

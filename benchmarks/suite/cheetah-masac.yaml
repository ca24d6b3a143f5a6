algorithm: masac
env: gymnasium_robotics:mamujoco_v1.parallel_env
env_config: {scenario: HalfCheetah, agent_conf: 2x3}
num_envs_per_env_runner: 4
stop: {env_steps: 200000}

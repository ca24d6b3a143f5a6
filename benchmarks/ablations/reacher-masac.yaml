algorithm: masac
env: gymnasium_robotics:mamujoco_v1.parallel_env
env_config: {scenario: Reacher, agent_conf: 2x1}
num_envs_per_env_runner: 4
stop: {env_steps: 10000}
final_evaluation_episodes: 32

# Four agents find their goals in a maze. Needs env_python=PYTHON, for an interpreter that has pogema 1.4.
algorithm: ppo
env: pogema:pogema_v0
env_config: {grid_config: {integration: PettingZoo, num_agents: 4, size: 8}}
num_envs_per_env_runner: 4
individual_rewards: true
# The rest was tuned without these.
robust_normalization: false
advantage_floor: 0
evaluation_config: {explore: false}
gamma: 0.9
stop: {env_steps: 60000}
final_evaluation_episodes: 100

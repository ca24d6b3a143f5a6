algorithm: mappo
env: rendezvous:Rendezvous
curriculum:
  - {options: {distance: 1}, until: {episode_return: 0.7}}
  - {options: {distance: 3}, until: {episode_return: 0.7}}
  - {options: {distance: 6}, until: {episode_return: 0.7}}
  - {options: {distance: 10}}
num_envs_per_env_runner: 16
stop: {env_steps: 20000}
final_evaluation_episodes: 100

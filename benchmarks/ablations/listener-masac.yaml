algorithm: masac
env: mpe2.simple_speaker_listener_v4:parallel_env
env_config: {continuous_actions: true}
num_envs_per_env_runner: 8
stop: {env_steps: 8000}
final_evaluation_episodes: 100

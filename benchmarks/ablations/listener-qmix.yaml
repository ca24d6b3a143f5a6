algorithm: qmix
env: mpe2.simple_speaker_listener_v4:parallel_env
num_envs_per_env_runner: 16
stop: {env_steps: 40000}
final_evaluation_episodes: 100

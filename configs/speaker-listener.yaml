# MAPPO on MPE's speaker-listener: one agent names the goal, the other goes there. Needs marl-sim[envs].
extends: spread
env: mpe2.simple_speaker_listener_v4:parallel_env
share_weights: false

# Three cameras with the teacher, among pillars and under a low ceiling.
extends: active-pose-taught
env_config: {scene: hall, violation_penalty: 0.01}

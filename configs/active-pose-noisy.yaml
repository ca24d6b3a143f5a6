# Three cameras with the teacher, in the crowd, with simulated detector errors.
extends: active-pose-taught
env_config: {box_noise: true}

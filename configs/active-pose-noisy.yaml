# Three taught cameras in the crowd, with boxes that err as a detector's do.
extends: active-pose-taught
env_config: {box_noise: true}

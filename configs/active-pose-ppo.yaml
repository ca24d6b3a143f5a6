# x
extends: active-pose
algorithm: ppo

# x
extends: active-pose
algorithm: dqn

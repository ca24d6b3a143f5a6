# x
extends: active-pose
algorithm: qmix

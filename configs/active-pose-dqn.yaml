# The camera team with independent DQN.
extends: active-pose-qmix
algorithm: dqn

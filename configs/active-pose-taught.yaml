# Three cameras in the crowd of 20, which learn from the teacher for longer than the demo's two.
extends: active-pose-demo
env_config: {cameras: 3, violation_penalty: 0.02}
model_config: {fcnet_hiddens: [256, 256]}
minibatch_size: 256
lr: [[0, 2.0e-3], [1500000, 2.0e-5]]
entropy_coeff: [[0, 0.2], [1500000, 0.03]]
stop: {env_steps: 1500000}

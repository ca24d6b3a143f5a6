# Three cameras in the crowd of 20, trained with the teacher for longer than the demo.
extends: active-pose-demo-teacher
env_config: {cameras: 3, violation_penalty: 0.02}
model_config: {fcnet_hiddens: [256, 256]}
minibatch_size: 256
lr: [[0, 2.0e-3], [1500000, 2.0e-5]]
entropy_coeff: [[0, 0.2], [1500000, 0.03]]
stop: {env_steps: 1500000}

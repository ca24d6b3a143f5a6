# The demo's scene with QMIX, without the teacher.
extends: active-pose-demo-teacher
algorithm: qmix
env_config: {actions: discrete, teacher: false}
gamma: 0.8
td_lambda: 0.5
training_intensity: 4
train_batch_size_per_learner: 128
epsilon: [[0, 1.0], [150000, 0.05]]
lr: [[0, 1.5e-3], [400000, 1.0e-4]]
# The other settings were tuned with these.
truncation_shrinkage: 0
mixer_skip: false
advantage_learning: 0.8
advantage_clip: null
tau: [[0, 0.1], [4000, 0.05], [12000, 0.025], [36000, 0.01], [100000, 0.003], [300000, 0.002]]

# The camera team with QMIX.
extends: active-pose
algorithm: qmix
env_config: {actions: discrete}
# The other settings were tuned with these extras off.
center_values: false
weight_averaging: 0
advantage_learning: 0
truncation_shrinkage: 0
mixer_skip: false
correct_traces: false
target_network_update_freq: 200
gamma: 0.8
td_lambda: 0.5
epsilon: [[0, 1.0], [15000, 0.05]]
lr: [[0, 1.5e-3], [30000, 3.0e-4]]
stop: {env_steps: 30000}

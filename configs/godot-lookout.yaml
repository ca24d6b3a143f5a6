# Two cameras in a Godot game must each follow another visitor. Run `make lookout` first.
algorithm: qmix
env: godot
env_config: {binary: build/lookout.x86_64, agents_per_arena: 2, graphics: true}
num_env_runners: 2
num_envs_per_env_runner: 4
num_gpus_per_env_runner: auto
stop: {env_steps: 40000}

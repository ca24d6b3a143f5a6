"""Builds of game engines as envs: Godot with the Godot RL Agents plugin, and Unity with ML-Agents."""

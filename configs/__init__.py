"""Preset experiments, as YAML."""

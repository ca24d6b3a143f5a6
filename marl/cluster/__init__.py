"""Starts Ray, and manages the remote runners and model servers that run on it."""

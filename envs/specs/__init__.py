"""Spaces, actions and groups as plain data, and their mapping to arrays."""

"""A runner's envs as one pool: building, stepping and restarting them."""

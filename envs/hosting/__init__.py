"""Envs in processes of their own. `channel` and `server` also run on Python 3.8, with NumPy alone."""

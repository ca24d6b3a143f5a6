"""Learners: each group's networks and optimisers, and the updates that train them."""

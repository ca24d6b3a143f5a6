"""A runner's envs in shards, each with its own sampler and thread."""

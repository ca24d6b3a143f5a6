"""Loads vision models, one copy per process, on the device that the placement plan assigned."""

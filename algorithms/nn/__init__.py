"""Actors, critics, mixers and encoders, in plain torch."""

"""Declaring and checking settings, for any layer."""

"""Recorded episodes: their format, and writing and reading them. See docs/recordings.md."""

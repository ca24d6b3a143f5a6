"""Settings and experiment files. Checking them needs neither Ray nor torch."""

"""Simulator programs: the bundled one, and (ignored by git) your own builds."""

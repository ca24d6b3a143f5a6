"""The comparisons that speed.py runs."""

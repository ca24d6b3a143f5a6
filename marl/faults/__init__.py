"""Noticing faults, reporting them, and ending the processes that they leave."""

"""Deadlines, events, and ending the processes that a fault leaves."""

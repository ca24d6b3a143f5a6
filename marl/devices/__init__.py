"""Finds the machine's GPUs, plans which process gets which, and resolves each process's torch device."""

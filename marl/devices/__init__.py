"""Taking stock of GPUs, planning who gets which, and resolving a process's device."""

"""Process supervision: timeouts, events, memory limits, and cleaning up child processes after a fault."""

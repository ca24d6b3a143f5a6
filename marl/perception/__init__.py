"""Loading vision models, one copy per process, on the device that the plan assigned."""

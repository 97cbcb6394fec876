"""First calls, each in a new process."""

"""Child processes, and this process's share of the machine."""

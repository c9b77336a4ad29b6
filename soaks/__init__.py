"""Long runs through faults, which `make test` has no time for."""

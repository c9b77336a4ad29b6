"""The worker's side that faces the bus. It never loads torch."""

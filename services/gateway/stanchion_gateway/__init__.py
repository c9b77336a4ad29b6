"""The gateway: speaks HTTP, turns text into tokens and back, and owns every request."""

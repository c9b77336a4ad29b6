"""The state behind /v1/responses: what is kept of each, and those that run in the background."""

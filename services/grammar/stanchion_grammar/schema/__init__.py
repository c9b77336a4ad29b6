"""JSON Schema: reading it, validating against it, and translating it to a grammar."""

"""Bulk work: OpenAI's batch lines, and the durable jobs that run them."""

"""The HTTP API: routes, access, and OpenAI's wire formats."""

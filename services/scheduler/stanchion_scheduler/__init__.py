"""The scheduler: admits, queues and places sequences on workers."""

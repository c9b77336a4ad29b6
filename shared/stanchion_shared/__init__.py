"""What the four services have in common: messages, the bus, the store and settings."""

__version__ = "0.1.0"

"""What the four services have in common."""

__version__ = "0.1.0"

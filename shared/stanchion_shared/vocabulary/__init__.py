"""A model's tokens as bytes, which the gateway, the compiler and the worker must see alike."""

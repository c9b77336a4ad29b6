"""The entry points of the worker's child processes, and the loading of a model in them."""

"""Makes of a GGUF file the folder that the rest of the worker expects of a model."""

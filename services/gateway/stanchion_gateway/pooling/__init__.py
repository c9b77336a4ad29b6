"""Embeddings, scores and rankings: the requests that an encoder answers."""

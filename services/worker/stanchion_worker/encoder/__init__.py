"""Models that turn a text, or a pair of texts, into one vector: embedders and rerankers."""

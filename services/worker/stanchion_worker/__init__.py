"""The worker: batches sequences, keeps the KV cache and runs the model."""

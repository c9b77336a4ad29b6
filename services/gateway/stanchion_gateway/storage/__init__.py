"""Where files and batches are kept: in JetStream, or in a folder."""

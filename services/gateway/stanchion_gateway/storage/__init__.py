"""Where files, batches and stored responses are kept: in JetStream, or in a folder."""

"""Text in and out: from a request to sequences, and from tokens to answers. No HTTP here."""

"""`stanchion bench`: measures OpenAI-compatible servers side by side."""

"""Tool calls and thinking: how models write them, how they are constrained and read back."""

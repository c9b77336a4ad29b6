"""From an image's file to the rows that stand for it in a prompt."""

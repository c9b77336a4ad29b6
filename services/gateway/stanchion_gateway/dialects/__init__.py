"""How each family of models writes calls and thinking, and the grammar and parser for that."""

"""The step loop: which sequences run, how many of their tokens, and what comes of them."""

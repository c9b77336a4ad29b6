"""One model over several processes. The first rank is the engine; the others only compute."""

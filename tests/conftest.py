import os

# Triton reads this when it is first imported, which any test may cause. `make test-gpu` sets 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

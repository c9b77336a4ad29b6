import os

# Triton reads this when it is first imported, which any test may cause. `make test-gpu` sets 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# Tests share the cores, so threads that spin while they wait only slow the others down.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

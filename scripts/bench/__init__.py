"""The parts of the benchmark scripts, which import this before NumPy and JAX."""

import os

# Peers get OpenBLAS at its best, and a share of the card.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

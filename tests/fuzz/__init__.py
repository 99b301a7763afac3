"""Random kernels, checked against NumPy. `docs/testing.md` explains the method."""

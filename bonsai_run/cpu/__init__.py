"""The model in NumPy: the reference for the kernels, and the engine without a GPU."""

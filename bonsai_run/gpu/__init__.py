"""The GPU engine, which plans a model's ops, fits them to a card and launches the kernels."""

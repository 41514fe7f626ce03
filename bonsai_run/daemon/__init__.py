"""Kept models: the process that holds a model, and the calls that talk to it."""

"""Batches requests into the engine's steps, and decides which of them hold memory."""

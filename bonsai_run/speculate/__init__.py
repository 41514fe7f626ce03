"""Speculative decoding: the drafters, and the n-gram table with its file."""

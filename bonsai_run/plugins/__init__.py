"""Adapters for other tools, which find them through entry points. Nothing here imports them."""

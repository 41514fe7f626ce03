"""The commands: options in, text out. Nothing outside this package prints."""

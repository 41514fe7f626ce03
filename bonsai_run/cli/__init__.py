"""The commands: options in, text out. Only this package and `jobs` print."""

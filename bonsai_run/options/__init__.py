"""The options of loading and of a request. Each is declared once, for Python, argv and JSON."""

"""ASGI middleware: authentication, limits, errors, metrics and logging."""

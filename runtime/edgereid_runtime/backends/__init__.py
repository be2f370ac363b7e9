"""Wraps each inference library behind the `Backend` protocol."""

"""Implements third-party re-ID networks, with their upstream state dict keys."""

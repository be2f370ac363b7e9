"""Adapts a model to a site's cameras without labels."""

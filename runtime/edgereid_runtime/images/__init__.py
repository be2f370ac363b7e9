"""Decodes, validates, crops and resizes images into model input."""

"""Scores embeddings and searches an in-memory index of templates."""

"""Computes embeddings of crops, sequences and tracks, on any backend."""

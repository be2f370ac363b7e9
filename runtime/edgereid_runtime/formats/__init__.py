"""Defines the stored formats: the manifest, the engine record, and the graph's tensor names and types."""

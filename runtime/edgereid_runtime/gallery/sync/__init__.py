"""Synchronizes a recognizer with its gallery: a write-behind queue for mutations, and polling for changes."""

"""Stores identities with their templates, and searches the named ones."""

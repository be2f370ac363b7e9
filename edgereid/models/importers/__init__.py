"""Imports third-party weights as plain models."""

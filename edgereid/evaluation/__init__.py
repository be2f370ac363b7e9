"""Computes re-ID metrics, and runs the parity check between a model and its reference."""

"""Diagnoses which jobs this machine can run, and how to fix the rest. It imports only the standard library."""

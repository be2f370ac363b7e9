"""Wraps the operating system: files, hardware, fork, timing and optional packages."""

"""Runs a `Recognizer` on recorded videos and their track files, and writes the results."""

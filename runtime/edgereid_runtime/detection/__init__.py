"""Detects people in video frames."""

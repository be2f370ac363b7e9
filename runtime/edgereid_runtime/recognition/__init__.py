"""Turns a tracker's tracks into people, with no labels and no threshold."""

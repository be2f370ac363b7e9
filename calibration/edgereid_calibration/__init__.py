"""Fits the parts of an export that depend on data: INT8 scales, the projection and the match threshold."""

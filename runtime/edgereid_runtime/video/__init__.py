"""Video input: decoded frames with timestamps."""

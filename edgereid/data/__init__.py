"""Dataset readers, clip sampling, lighting simulation and synthetic data."""

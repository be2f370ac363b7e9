"""Trains a model with the sampler, losses and schedule that its recipe specifies."""

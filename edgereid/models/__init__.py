"""The PyTorch models, their configs and checkpoints, and the catalog of pretrained models."""

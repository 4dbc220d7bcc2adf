"""Checkpoints, subgraphs and branches."""

"""Tiny twins: real architectures with little depth and width and random weights."""

"""The VeRL-Omni host."""

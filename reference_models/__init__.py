"""Tiny twins of real architectures, and a FlowGRPO trainer."""

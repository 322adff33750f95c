"""FlowGRPO through a package's own adapters."""

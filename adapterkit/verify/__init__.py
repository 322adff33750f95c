"""`adapterkit verify`: run the contracts on each package and report the results."""

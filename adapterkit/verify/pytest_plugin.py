"""One pytest test for each package and contract."""

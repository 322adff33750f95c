"""`adapterkit new`: plan the files of an integration, then write all of them or none."""

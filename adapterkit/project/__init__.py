"""The user's project: the adapter packages in it and what pyproject.toml says about them."""

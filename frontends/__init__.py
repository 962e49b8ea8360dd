"""Builders and importers: thin layers that turn other systems' graphs into core ops."""

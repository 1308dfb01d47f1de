"""Fetching an item by its index, and testing whether a set holds an item."""

"""Fetching an item by its index, and testing whether a set holds an item.

Read in this order: `entries` (what a row holds), `grid` (a table's shape, and what it costs),
`oprf` (the function that a client pays for), `messages`, and `rows` (fetching rows privately).
"""

"""Splint, respond and unsplint: the schemes, and the servers that answer them."""

"""Checks on input, pytrees and files, which every other package uses."""

"""Factorisations, products, sums and distances."""

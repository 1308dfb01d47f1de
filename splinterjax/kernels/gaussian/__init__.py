"""The densities, moments, divergences and draws of Gaussian mixtures."""

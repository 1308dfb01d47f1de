"""Small batched linear algebra, Gaussian mixtures, EM, divergences and distance covariance."""

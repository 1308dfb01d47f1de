"""ChaCha20, a universal hash, and products of polynomials."""

"""Every trick for speed. Each operation has a plain reference, and tuned forms held against it."""

"""Independent answers, in NumPy float64, which the tests and the benchmarks share."""

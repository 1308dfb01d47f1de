"""How any kernel runs: choosing its form, and tiles, sharding, padding and float64."""

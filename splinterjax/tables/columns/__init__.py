"""What a column holds, as its owner declares it or as noisy counts show it."""

"""What users want done, written once against the `Server` protocol."""

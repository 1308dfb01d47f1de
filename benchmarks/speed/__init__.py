"""One module per subject, each with `rows(options)`, which yields `harness.Row`s."""

"""Fitting a mixture to rows by expectation-maximisation."""

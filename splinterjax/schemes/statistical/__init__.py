"""Statistical splinters, which hide a query perfectly from a server of public records."""

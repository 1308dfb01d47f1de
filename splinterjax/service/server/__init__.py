"""The server's side of the service."""

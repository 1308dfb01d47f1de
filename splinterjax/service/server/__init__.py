"""The server's side of the service.

Five files hold the public names: `start` has `serve`, `running` has what that returns, `state` has
the tokens and charges, `records` has what an owner gives, and `editing` has `StoredTable`.

A request arrives on one of the `connections`, is admitted and charged by `endpoints`, and is
answered by a `collection`. The folder `store` keeps each collection's table in the state folder.
"""

"""Every task across HTTP: the wire format, the client, the server, its tokens and budgets.

The client is `client` over `transport`. The server is `server`, whose `app` admits requests, has a
collection's `holdings` answer them, and charges them in `state`. The owner writes changes to the
`journal`, which `tables` follow. Both sides share `wire` and `catalogue`.
"""

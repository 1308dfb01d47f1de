"""Every task across HTTP.

The `client` reaches a server, and runs jobs that survive being cut short. The `server` holds tables
that their owner can change, and charges each answer to a token. Both share `wire` and `catalogue`.
"""

"""The cryptography: the messages of each scheme, and its steps to splint, respond and unsplint."""

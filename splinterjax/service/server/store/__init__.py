"""How the state folder keeps a table.

Its live records are in `blocks`, and the `journal` describes it and notes each change. Its
`prepared` form answers requests, and has a file that lags behind the journal. When a server starts,
`opening` compares the `inputs` that it was given with what is stored, and `upgrade` converts what
an earlier release wrote.
"""

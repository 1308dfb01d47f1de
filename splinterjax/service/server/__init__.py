"""The server's side of the service.

`start` checks the options, and `running` keeps the thread. `app` admits a request, has a
collection's `holdings` answer it, and charges it in `state`.

A table's live records are in `blocks`, which its owner changes through `editing`. The `journal`
notes each change, and `tables` applies those to the `prepared` form that answers.
"""

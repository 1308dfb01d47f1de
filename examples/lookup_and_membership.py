"""Check passwords against a list of leaked ones, and fetch advice, without showing either."""

import splinterjax as sj

LEAKED = ["123456", "password", "qwerty", "letmein", *(f"summer{year}" for year in range(2100))]
ADVICE = ["It is not on the list.", "It has leaked. Change it wherever you use it."]

# The server. Its key stays with it, so a client can test only what it asks about.
leaked = sj.ItemSet.from_items(sj.secret_key(), LEAKED)
advice = sj.ItemTable.from_items(ADVICE)

# The client. The server learns only that two items were tested, and two fetched.
passwords = ["summer2019", "marble-otter-94-violin"]
found = sj.contains(sj.secret_key(), passwords, leaked)
texts = sj.retrieve(sj.secret_key(), found.astype(int), advice)

for password, text in zip(passwords, texts, strict=True):
    print(f"{password}: {text.decode()}")
assert [text.decode() for text in texts] == [ADVICE[1], ADVICE[0]]

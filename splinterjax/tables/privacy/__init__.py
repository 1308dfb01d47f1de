"""All that a table decoy's guarantee rests on. No other code of a private fit sees a row."""

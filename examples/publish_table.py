"""Publish a table of loans, and train a model on the synthetic rows that works on the real ones."""

import jax
import numpy as np

import splinterjax as sj
from splinterjax.tables.files import write_table

rng, count = np.random.default_rng(0), 10_000
income = rng.lognormal(10.3, 0.5, count).round(-2)
amount = (income * rng.uniform(0.1, 1, count)).round(-3)
home = rng.choice(["rents", "owns", "other"], count, p=[0.5, 0.48, 0.02])
risk = 6 * amount / income + 1.5 * (home == "rents") + rng.logistic(size=count)
loans = {
    "opened": np.datetime64("2021-01-01") + rng.integers(0, 1000, count),
    "income": np.where(rng.random(count) < 0.05, np.nan, income),
    "amount": amount,
    "home": home,
    "defaulted": risk > 5.5,
}

# These come from the lender's application form, and not from the rows.
public = {"home": {"categories": ["rents", "owns", "other"]}, "amount": {"bounds": [0, 250_000]}}
decoy = sj.fit_table(sj.secret_key(), loans, epsilon=1.0, columns=public)
print(decoy)
rows = decoy.sample(jax.random.key(0))
write_table("synthetic_loans.csv", rows)

report = sj.audit.score_table(loans, rows, label="defaulted")
print(report)
assert report.synthetic.two_way < 0.1
assert report.synthetic.prediction > report.real.prediction - 0.1

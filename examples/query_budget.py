"""Choose a query budget: find how few queries give away 1,797 images of handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

from splinterjax.audit import audit_budget

images = load_digits().data
report = audit_budget(images)
print(report)

# Pixels take only 17 values, so one private score can carry several of them.
best = report.lattice_cheapest
assert best.method == "packing"
assert best.queries < images.shape[1] / 2
np.testing.assert_array_equal(best.attempts[-1].records, images)

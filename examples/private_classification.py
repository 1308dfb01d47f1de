"""Classify handwritten digits by their nearest neighbours, which another party holds.

The server never sees an image, nor which of its records were closest. The digits are
scikit-learn's copy of the UCI set by Alpaydin and Kaynak.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import splinterjax as sj

NEIGHBOURS = 3
images, labels = load_digits(return_X_y=True)
held, asked = slice(0, 1500), slice(1500, None)

# The server. Its labels are public here; private_search.py shows how to fetch them privately.
database = sj.Database.from_records(images[held], metric="l2")

# The client.
indices, _ = sj.nearest(sj.secret_key(), images[asked], database, k=NEIGHBOURS)
votes = labels[held][np.asarray(indices)]
accuracy = np.mean([np.bincount(row).argmax() for row in votes] == labels[asked])

plain = KNeighborsClassifier(NEIGHBOURS).fit(images[held], labels[held])
plain_accuracy = plain.score(images[asked], labels[asked])
kilobytes = database.info.traffic(len(votes)).total / len(votes) / 1e3
print(f"Accuracy {accuracy:.3f} in private and {plain_accuracy:.3f} in the clear.")
print(f"Each image moved {kilobytes:.0f} kB.")
assert abs(accuracy - plain_accuracy) < 0.01

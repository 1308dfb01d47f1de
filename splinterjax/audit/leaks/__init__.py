"""What a server or a client can recover under each scheme, measured against chance."""

from splinterjax.audit.leaks.chance import PermutationTest, cosine_test, label_test, pairing_test
from splinterjax.audit.leaks.classifier import ClassifierTest, classifier_test
from splinterjax.audit.leaks.items import items_read
from splinterjax.audit.leaks.matrices import rotation_test
from splinterjax.audit.leaks.queries import seen_vectors
from splinterjax.audit.leaks.reconstruction import (
    drop_top_singular_values,
    least_singular_vector,
    read_entries,
    record_in_span,
    smoothest_in_span,
    spectrum,
)
from splinterjax.audit.leaks.report import Leak, LeakReport
from splinterjax.audit.leaks.table import audit_leaks

__all__ = [
    "ClassifierTest", "Leak", "LeakReport", "PermutationTest", "audit_leaks", "classifier_test",
    "cosine_test", "drop_top_singular_values", "items_read", "label_test",
    "least_singular_vector", "pairing_test", "read_entries", "record_in_span", "rotation_test",
    "seen_vectors", "smoothest_in_span", "spectrum",
]  # fmt: skip

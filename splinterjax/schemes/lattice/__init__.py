"""Lattice splinters: ring-LWE encryption, on which a server computes dot products.

Read in this order: `ring` (parameters and random elements), `packing` (where each number goes),
`client` (encrypt and decrypt), `table` and `server` (the answer), `encoding` (floats to integers
and back), `scheme` (the client's two steps).
"""

from splinterjax.schemes.lattice.messages import LatticeLayout, LatticeReply, LatticeSplinters

Layout = LatticeLayout
__all__ = ["LatticeLayout", "LatticeReply", "LatticeSplinters"]

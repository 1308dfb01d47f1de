"""Lattice splinters: ring-LWE encryption, on which a server computes dot products.

Read in this order: `ring` (arithmetic), `packing` (where each number goes), `client` (encrypt and
decrypt), `table` and `server` (the answer), `scheme` (floats to integers and back).
"""

from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters, Layout, Traffic

__all__ = ["LatticeReply", "LatticeSplinters", "Layout", "Traffic"]

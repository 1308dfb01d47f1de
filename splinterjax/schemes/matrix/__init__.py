"""Matrix splinters: a server inverts a rotated matrix, and the client checks and restores it."""

from splinterjax.schemes.matrix.client import MatrixSecret, splint_matrix
from splinterjax.schemes.matrix.messages import InverterInfo, MatrixReply, MatrixSplinters
from splinterjax.schemes.matrix.woodbury import woodbury

__all__ = [
    "InverterInfo",
    "MatrixReply",
    "MatrixSecret",
    "MatrixSplinters",
    "splint_matrix",
    "woodbury",
]

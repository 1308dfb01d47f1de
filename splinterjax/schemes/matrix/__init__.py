"""Matrix splinters: a server inverts a rotated matrix, and the client checks and restores it."""

from splinterjax.schemes.matrix.client import splint_matrix, woodbury
from splinterjax.schemes.matrix.messages import InverterInfo, MatrixReply, MatrixSplinters

__all__ = ["InverterInfo", "MatrixReply", "MatrixSplinters", "splint_matrix", "woodbury"]

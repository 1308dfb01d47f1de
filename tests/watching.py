"""A server that keeps what it is sent, and may damage what it returns."""

import jax

import splinterjax as sj


class Watched:
    def __init__(self, server, tamper=lambda reply: reply):
        self.server, self.info, self.tamper = server, server.info, tamper
        self.seen, self.bytes = [], 0

    def respond(self, key, request):
        reply = sj.respond(key, self.server, request)
        self.seen.append(request)
        self.bytes += sum(leaf.nbytes for leaf in jax.tree.leaves((request, reply)))
        return self.tamper(reply)

    def splinters(self):
        """The lattice splinters among the requests for rows."""
        return [each.splinters for each in self.seen if getattr(each, "splinters", None)]


def damaging(turn, leaf_number, place):
    """A `tamper` that flips one bit in one array of the reply to request number `turn`."""
    turns = iter(range(2**30))

    def tamper(reply):
        if next(turns) != turn:
            return reply
        leaves, structure = jax.tree.flatten(jax.device_get(reply))
        leaves[leaf_number] = leaf = leaves[leaf_number].copy()
        leaf.reshape(-1)[place % leaf.size] ^= 1 << 8 * leaf.itemsize - 2
        return jax.tree.unflatten(structure, leaves)

    return tamper

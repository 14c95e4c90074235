"""One rule for each higher-order primitive that autofit looks inside. A new one is one more in `RULES`."""

from autofit.graph._ir import Node
from autofit.graph.regions._cond import Cond, handed_over
from autofit.graph.regions._rule import Body, Link, Rule
from autofit.graph.regions._scan import Scan, overwritten
from autofit.graph.regions._shard_map import ShardMap
from autofit.graph.regions._while import While

RULES: dict[str, Rule] = {"scan": Scan(), "while": While(), "cond": Cond(), "shard_map": ShardMap()}


def rule(node: Node) -> Rule:
    """The rule of a node that has bodies."""
    return RULES[node.op]

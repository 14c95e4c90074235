"""Rematerialization: dropping values after the forward pass, and making them again when needed."""

from autofit.graph import Graph, profile
from autofit.rewrite._hoisted import sink_broadcasts
from autofit.rewrite.remat._limit import within
from autofit.rewrite.remat._policies import by_name


def remat(graph: Graph, setting: float | str) -> Graph:
    """`setting` is a name, or the share of the graph's estimated working memory to stay within."""
    if isinstance(setting, str) and setting != "max":
        return by_name(sink_broadcasts(graph), setting)
    limit = 0 if isinstance(setting, str) else setting * profile(graph).peak
    return within(sink_broadcasts(graph), limit)

"""Where a step's memory goes, in the user's terms."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from autofit import _compat as compat
from autofit.cost import CostModel, Profile, flops
from autofit.graph import (
    Graph,
    Node,
    Phase,
    Var,
    kinds,
    links,
    module_path,
    phase,
    regions,
    roles,
    source_line,
)
from autofit.graph.batch import batch_values
from autofit.planner._results import Breakdown, BufferGroup, Explanation, Probe, Share, Weighed
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, in_use, visible_part, without

# The points of a curve, of which each trip of a loop needs at least this many to be drawn.
_POINTS, _POINTS_PER_TRIP = 240, 4
# How many groups of buffers, and how many single arrays, are listed.
_MOST_GROUPS, _MOST_ARRAYS = 12, 5
# How many elementwise operations may lie between attention's product and what still counts as its scores.
_SOFTMAX_REACH = 8
_FIXED = ("arguments", "outputs", "constants")
_SHARES = {Phase.FORWARD: "activations", Phase.BACKWARD: "gradients", Phase.OUTSIDE: "scratch"}


def explain(step: TargetedStep, plan: Plan, probes: Sequence[Probe] = ()) -> Explanation:
    """`probes` are compiles of this very step."""
    compiled = {probe.plan: probe for probe in probes if probe.memory.sized}
    before, after = (breakdown(step, each, compiled.get(each)) for each in (Plan(), plan))

    def weighed(each: Plan, words: str, probe: Probe | None = None) -> Weighed:
        fixed, working, _ = step.costing.estimate(each)
        size = probe.peak_bytes if probe else fixed + working
        return Weighed(words, size, step.costing.slowdown(each), probe is not None)

    techniques, parts = in_use(plan), [weighed(Plan(), Plan().describe())]
    for i, technique in enumerate(techniques, 1):
        parts.append(weighed(without(plan, techniques[i:]), f"+ {technique.describe(plan)}"))
    plans = sorted(step.costing.estimated, key=lambda each: (each == plan, each in compiled))
    found = [weighed(each, each.describe(), compiled.get(each)) for each in plans]
    arguments = argument_shares(step, Plan()), largest_arrays(step, Plan())
    return Explanation(*arguments, before, after, parts, found)


def _inputs(step: TargetedStep, plan: Plan) -> Iterator[tuple[str, str, Var]]:
    captured, held = step.captured, step.costing.boundary(plan).arguments
    found = zip(captured.arguments, captured.names, step.costing.program(visible_part(plan)).graph.inputs)
    return (item for item in found if item[-1] in held)


def argument_shares(step: TargetedStep, plan: Plan) -> list[Share]:
    totals: Counter[str] = Counter()
    for argument, _, v in _inputs(step, plan):
        totals[argument] += step.costing.cost.size(v)
    return [Share(*item) for item in totals.most_common()]


def largest_arrays(step: TargetedStep, plan: Plan) -> list[Share]:
    """Among the arguments, and the outputs that are not just their new values."""
    captured = step.captured
    found = [(name, v) for _, name, v in _inputs(step, plan)]
    shapes = {v.shape for _, v in found}
    graph = step.costing.program(visible_part(plan)).graph
    results = jax.tree.leaves_with_path(captured.results(captured.all_results(graph.outputs, graph.inputs)))
    found += [
        (f"output{jax.tree_util.keystr(path)}", v)
        for path, v in results
        if isinstance(v, Var) and v.shape not in shapes
    ]
    shares = [Share(f"{name} {_shape(v)}", step.costing.cost.size(v)) for name, v in found]
    return sorted(shares, key=lambda share: -share.bytes)[:_MOST_ARRAYS]


def _shape(v: Var) -> str:
    return f"{v.dtype}[{','.join(map(str, v.shape))}]"


class _Alive(NamedTuple):
    value: Var
    node: Node
    size: int
    share: str
    description: str


def _alive(
    graph: Graph, memory: Profile, cost: CostModel, phases: dict[Node, Phase], batched: set[Var]
) -> Iterator[_Alive]:
    """The buffers at the peak, with those inside the body that is then running."""
    if not graph.nodes:
        return
    at, makers = int(memory.live.argmax()), graph.producers()
    for buffer in memory.buffers:
        if buffer.start <= at <= buffer.end:
            v, node = buffer.value, makers.get(buffer.value, graph.nodes[buffer.start])
            accumulates = node.op == "scan" and v in node.scan_outputs(node.outputs)[0] and v not in batched
            share = _SHARES[Phase.BACKWARD if accumulates else phases[node]]
            yield _Alive(v, _origin(v, node), buffer.size, share, _describe(v, node, makers))
    if (node := graph.nodes[at]).bodies:
        yield from _alive(*_fullest_body(node, cost), cost, phases, batched)
    elif memory.inner[at] and node.outputs:
        size, share = int(memory.inner[at]), _SHARES[phases[node]]
        yield _Alive(node.outputs[0], node, size, share, f"temporaries inside {node.op}")


def _fullest_body(node: Node, cost: CostModel) -> tuple[Graph, Profile]:
    return max(zip(node.bodies, cost.body_profiles(node)), key=lambda pair: pair[1].peak)


def _origin(v: Var, node: Node) -> Node:
    """For the result of a loop or a branch, the node inside that made it."""
    for body in node.bodies:
        for inner in (link.source for link in links(node) if link.sink is v):
            if maker := body.producers().get(inner):
                return _origin(inner, maker)
    return node


def _describe(v: Var, node: Node, makers: dict[Var, Node]) -> str:
    if node.op == "scan" and v in node.scan_outputs(node.outputs)[1]:
        inner = node.body.outputs[node.outputs.index(v)]
        return f"stacked {_describe(inner, _origin(v, node), node.body.producers())}"
    # Attention scores pair two long axes, by a batched product or elementwise operations after one.
    frontier = [node]
    for _ in range(_SOFTMAX_REACH):
        for n in frontier:
            if (
                n.op == "dot_general"
                and n.params["dimension_numbers"][1][0]
                and v.elements > max(u.elements for u in n.inputs)
            ):
                return "per-example gradients" if _is_per_example(n, makers) else "attention scores"
        inputs = [u for n in frontier if n.op in kinds.LIGHT for u in n.inputs if u.elements == v.elements]
        frontier = [makers[u] for u in dict.fromkeys(inputs) if u in makers]
    return f"result of {node.op}"


def _is_per_example(product: Node, makers: dict[Var, Node]) -> bool:
    """Whether a batched product is a weight's gradient under `vmap`, and not that of a softmax's scores."""
    if phase(product) is not Phase.BACKWARD or "vmap" not in compat.transforms(product.source):
        return False
    return not any(
        node.op == "exp" and v.elements == product.outputs[0].elements for v, node in makers.items()
    )


def _batched(graph: Graph, step: TargetedStep) -> set[Var]:
    inputs = step.costing.program(Plan()).graph.inputs
    if any(inputs[i].shape[dim] == 1 for i, dim in step.batch_dims) or step.batch_size == 1:
        return {v for node in graph.walk() for v in (*node.inputs, *node.outputs) if 1 in v.shape}
    return batch_values(graph)


def breakdown(step: TargetedStep, plan: Plan, probe: Probe | None = None) -> Breakdown:
    """With the plan's `probe`, it adds up to the compiled figure."""
    found = _estimated(step, plan)
    return _brought_to(found, probe.peak_bytes, step.costing.boundary(plan).total_bytes) if probe else found


def _brought_to(found: Breakdown, peak: int, fixed: int) -> Breakdown:
    """What the compiler needs beyond the estimate is one more share. If it needs less, temporaries shrink."""
    # Results that were estimated whole may have been compiled in shards.
    kept = _FIXED if fixed <= peak else ()
    fixed = sum(share.bytes for share in found.shares if share.name in kept)
    scale = min((peak - fixed) / max(found.peak_bytes - fixed, 1), 1)
    shares = [s if s.name in kept else s._replace(bytes=int(scale * s.bytes)) for s in found.shares]
    if found.peak_bytes < peak:
        shares.append(Share("the rest, which only the compiler sees", peak - found.peak_bytes))
    heights = np.maximum(np.array(found.timeline, float) - fixed, 0)
    heights = heights / heights.max() if heights.any() else np.ones_like(heights)
    return dataclasses.replace(
        found,
        peak_bytes=peak,
        shares=shares,
        groups=[group._replace(bytes=int(scale * group.bytes)) for group in found.groups],
        timeline=[fixed + round(height * (peak - fixed)) for height in heights],
        batch_bytes=min(found.batch_bytes, peak),
        compiled=True,
    )


def _estimated(step: TargetedStep, plan: Plan) -> Breakdown:
    graph, cost, boundary = step.costing.program(plan).graph, step.costing.cost, step.costing.boundary(plan)
    memory, batched = cost.profile(graph), _batched(graph, step)
    shares = Counter(dict.fromkeys(_SHARES.values(), 0))
    grouped = defaultdict(list)
    for item in _alive(graph, memory, cost, roles(graph).phases, batched):
        shares[item.share] += item.size
        module = re.sub(r"\d+", "*", module_path(item.node))
        grouped[item.description, module, source_line(item.node), _shape(item.value)].append(item)
    working = step.costing.estimate(plan).working
    shares["scratch"] += working - memory.peak
    timeline = boundary.total_bytes + cost.traits.overhead * _timeline(graph, memory, cost, _POINTS)
    groups = [
        BufferGroup(*key, len(items), sum(item.size for item in items), items[0].value in batched)
        for key, items in grouped.items()
    ]
    groups.sort(key=lambda group: -group.bytes)
    fixed = map(Share, _FIXED, (boundary.argument_bytes, boundary.output_bytes, boundary.constant_bytes))
    growing = sum(g.bytes for g in groups if g.grows_with_batch) + sum(
        step.costing.cost.size(v) for v in graph.inputs if v in batched
    )
    return Breakdown(
        peak_bytes=boundary.total_bytes + working,
        shares=[share for share in (*fixed, *(Share(*item) for item in shares.items())) if share.bytes],
        groups=groups[:_MOST_GROUPS],
        timeline=list(map(int, timeline)),
        batch_bytes=growing,
        flops=flops(graph),
    )


def _timeline(graph: Graph, memory: Profile, cost: CostModel, points: int) -> np.ndarray:
    """The most memory in each of `points` equal spans of time. A short loop shows each of its steps."""
    result = np.zeros(points, np.int64)
    ends = np.cumsum(cost.node_seconds(graph))
    if not ends.size or not ends[-1]:
        return result
    edges = np.minimum(np.concatenate([[0], ends / ends[-1] * points]).astype(int), points - 1)
    for i, node in enumerate(graph.nodes):
        span, level = result[edges[i] : edges[i + 1] + 1], memory.live[i]
        trips = regions.rule(node).trips(node) if node.bodies else 0
        if len(span) >= _POINTS_PER_TRIP * trips > 0:
            inside = np.tile(_timeline(*_fullest_body(node, cost), cost, len(span) // trips), trips)
            level += inside[np.arange(len(span)) * len(inside) // len(span)] - memory.inner[i]
        np.maximum(span, level, out=span)
    return result

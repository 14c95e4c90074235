"""Reading a mask: which keys a run of queries can do without, and how to tell at run time that it could.

A block of keys is left out only on proof that it changes nothing: there, all that is summed along the keys is
zero, and so is every result for those keys. The proof follows ranges of values, so it needs no pattern. In
`causal & padding` the first part alone settles a block, whatever the second is.

One step is beyond proof. A masked score vanishes in the softmax only if its row has a far greater one, and a
row that is wholly masked has none: it attends to all keys alike. So the proof *claims* that the row's maximum
lies far above the block's scores, and `floors` gives what that maximum must then exceed at run time.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from autofit.graph import Graph, Node, Var
from autofit.graph.axes import Axis
from autofit.rewrite.tiles import _ranges as ranges
from autofit.rewrite.tiles._axes import Way
from autofit.rewrite.tiles._floors import Floors
from autofit.rewrite.tiles._ranges import Range

# The keys are cut into this many blocks, which are kept or left out whole.
_BLOCKS = 16
# A claim is made for scores that are usually below this, so that it will usually hold.
_MASKED = 2 * ranges.VANISHING
# What these give for masked scores and a statistic of their row, if that lies far above them.
_CLAIMED = {"reduce_max": ranges.ANY, "sub": Range.between(-np.inf, ranges.VANISHING), "eq": ranges.ZERO}


class _Claim(NamedTuple):
    """`statistic` lies far above `scores`, in blocks that all come before the diagonal or all after it."""

    scores: Var
    statistic: Var
    is_before: bool


def cuts(length: int, count: int) -> list[range]:
    """Equal parts, of which the last takes the remainder too."""
    starts = range(0, length // count * count, length // count)
    return list(map(range, starts, [*starts[1:], length]))


class Mask:
    """What a region of self-attention hides from each of some `runs` of queries.

    Attributes:
      visible: For each run, the keys that it needs.
      statistics: The values of the region, such as the rows' maxima, that have `floors`.
    """

    def __init__(self, region: Graph, queries: Way, keys: Way, runs: Iterable[range]) -> None:
        self._region, self._queries, self._keys, self._makers = region, queries, keys, region.producers()
        self._claims: defaultdict[_Claim, list[dict[Var, Range]]] = defaultdict(list)
        self.visible = {rows: self._needed(rows) for rows in runs}
        self.statistics = list(dict.fromkeys(claim.statistic for claim in self._claims))

    def floors(self, *args: Any) -> list[Any]:
        """A scalar for each statistic, from the region's operands.

        A row gets the same results from its `visible` keys as from all, if with those alone its statistics
        exceed these. Raises `UnboundedError` if the scores are made in a way that has no known bound.
        """
        floors = Floors(self._region, args, self._is_wide)
        found = defaultdict(list)
        for claim, blocks in self._claims.items():
            found[claim.statistic].append(floors.above(claim.scores, blocks))
        return [functools.reduce(jnp.maximum, found[v]) for v in self.statistics]

    def _is_wide(self, v: Var) -> bool:
        return all(way.tiling.labels.of(v) for way in (self._queries, self._keys))

    def _needed(self, rows: range) -> range:
        proofs = {block: self._proof(rows, block) for block in cuts(self._keys.rows, _BLOCKS)}
        needed = [block for block, proof in proofs.items() if proof is None]
        visible = range(needed[0].start, needed[-1].stop)
        for block, proof in proofs.items():
            if proof and block.start not in visible:
                claims, found = proof
                for claim in claims:
                    self._claims[claim].append(found)
        return visible

    def _proof(self, rows: range, block: range) -> tuple[list[_Claim], dict[Var, Range]] | None:
        """If these rows can do without the block: what that rests on, and each value's range there."""
        if block[0] <= rows[-1] and rows[0] <= block[-1]:
            return None
        claims, found, usual = [], dict[Var, Range](), dict[Var, Range]()
        for node in self._region.nodes:
            found.update({v: ranges.of_input(v) for v in node.inputs if v not in found})
            operands, out = [found[v] for v in node.inputs], node.outputs[0]
            usually = [usual.get(v) or _usually(found[v], v) for v in node.inputs]
            is_masked = node.op in _CLAIMED and node.inputs[0].is_float and usually[0].ends[1] < _MASKED
            if node.op == "iota":
                result = self._positions(node, rows, block)
            elif is_masked and (statistic := self._statistic(node)):
                claims.append(_Claim(node.inputs[0], statistic, block.start < rows.start))
                result = _CLAIMED[node.op]
            elif _reduces(node, self._keys):
                if node.op not in ("reduce_sum", "dot_general") or not any(x.is_zero for x in operands):
                    return None
                result = ranges.ANY
            else:
                result = ranges.of_result(node, operands)
                if out.is_float and result.ends[1] == np.inf:
                    usual[out] = _usually(ranges.of_result(node, usually), out)
            if _reduces(node, self._queries) and not result.is_zero:
                result = ranges.ANY
            found.update(dict.fromkeys(node.outputs, result))
        for_keys = (found[v] for v in self._region.outputs if self._keys.tiling.labels.of(v))
        return (claims, found) if all(x.is_zero for x in for_keys) else None

    def _positions(self, iota: Node, rows: range, block: range) -> Range:
        (out,), counted = iota.outputs, Axis(iota.params["dimension"])
        corners: Sequence[list[int]] = [rows[0], rows[0], rows[-1], rows[-1]], [block[0], block[-1]] * 2
        for way, at in zip((self._queries, self._keys), corners):
            if way.tiling.labels.of(out) == counted and jnp.issubdtype(out.dtype, jnp.integer):
                is_exact = out.shape[counted.dim] <= jnp.iinfo(out.dtype).max
                return Range(np.array(at, float), np.array(at, float)) if is_exact else ranges.ANY
        return ranges.ANY

    def _statistic(self, node: Node) -> Var | None:
        """A value with an entry for each query, and no greater than what `node` sets the scores against."""
        v = node.outputs[0] if node.op == "reduce_max" else node.inputs[1]
        while (maker := self._makers.get(v)) and (maker.op in ranges.MOVES or maker.op == "max"):
            sources = [u for u in maker.inputs if not u.is_literal]
            if len(sources) != 1:
                break
            (v,) = sources
        axis = self._queries.tiling.labels.of(v)
        return v if maker and axis and axis.is_plain and not self._keys.tiling.labels.of(v) else None


def _reduces(node: Node, way: Way) -> bool:
    return node in way.tiling.slicings and bool(way.tiling.slicings[node].reduce)


def _usually(x: Range, v: Var) -> Range:
    """A guess, on which no result depends: a float with no known bound, such as a score, is small."""
    return ranges.EITHER if v.is_float and x.ends[1] == np.inf else x

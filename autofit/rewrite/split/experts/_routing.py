"""Taking the sort out of a mixture of experts, whose tokens are independent although the sort mixes them.

    order = argsort(ids)
    h = ragged_dot(x[order], w, bincount(ids))        h = routed_dot(x, w, ids)
    y = tanh(h)[argsort(order)]                       y = tanh(h)

Each value `v` that is in sorted order is given a *twin*, such that `v == twin[order]`. The twin of a sort's
result is its operand. An operation that treats rows alike makes the twin of its result from those of its
operands. Where the order no longer shows, after an unsort or a sum over rows, the result itself is made from
twins, and the sorted values are left unread.

Every step is an identity, and the sorted values stay for whatever reads them in another way, such as a rank
within an expert that is held against a capacity. So what cannot be proved is as it was, and runs whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from autofit.graph import Graph, Node, Var, kinds, prune, ragged
from autofit.graph.axes import Axis, Slicing, follow
from autofit.rewrite.split._typed import is_explicitly_sharded
from autofit.rewrite.split.experts._companions import Companion, Sweep
from autofit.rewrite.split.experts._counts import counted, repeated_sizes
from autofit.rewrite.split.experts._recounts import without_recounts
from autofit.rewrite.split.experts._regular import indexed_dims, without_indices
from autofit.rewrite.split.experts._values import is_integer

# Along an axis that these can be sliced on, they also take no notice of a row's position.
_ROWS_ALIKE = kinds.LIGHT | kinds.PRODUCTS | kinds.ORDERING | {"scatter-add", ragged.ROUTED_DOT}
_ROWS_ALIKE -= {"random_bits", ragged.RAGGED_DOT}
_FIRST = Axis(0)


class _Sort(NamedTuple):
    """A permutation that sorts `keys`. Unstable sorts of the same keys are told apart by their `result`."""

    keys: Var
    result: Var | None = None


class _Sorted(NamedTuple):
    """The value is its companion, permuted by `sort` along `axis`."""

    sort: _Sort
    axis: Axis = _FIRST


class _Counts:
    """The value is how many of its companion's entries equal 0, 1, 2 and so on."""


def unsorted(graph: Graph) -> Graph:
    """`graph`, with `routed_dot` on unsorted rows wherever that provably equals a `ragged_dot`."""
    groups = {node.inputs[2].shape[-1] for node in graph.walk() if node.op == ragged.RAGGED_DOT}
    if not groups:
        return graph
    sweep = _Unsorter()
    result = prune(without_recounts(sweep.graph(graph), sweep.values, groups))
    live = {v for node in result.walk() for v in node.outputs}
    replaced = [original for original, new in sweep.products if new in live]
    # A product that is also read in sorted order would now be computed twice.
    return result if replaced and live.isdisjoint(replaced) else graph


class _Unsorter(Sweep):
    def __init__(self) -> None:
        super().__init__()
        self.products: list[tuple[Var | None, Var]] = []
        self._inverses: dict[Var, _Sort] = {}

    def visit(self, node: Node) -> None:
        if is_explicitly_sharded(node):  # A twin may then need another type.
            self.emit(node)
            return
        rules = (self._sort, self._ragged_dot, self._by_inverse, self._no_collisions, self._row_by_row)
        if not any(rule(node) for rule in rules):
            self._add(node)
        for v in node.outputs:
            self._find_counts(node, self.named(v))

    def _add(self, node: Node) -> list[Var]:
        """Adds `node` or something simpler, and gives the results."""
        if simpler := without_indices(node, self.values):
            self.rename(node.outputs[0], self.compute(node, simpler, *node.inputs))
        else:
            self.emit(node)
        return list(map(self.named, node.outputs))

    def _twin(self, v: Var, order: _Sorted) -> Var | None:
        found = self.companion(v, _Sorted)
        if found and found.meaning == order:
            return found.var
        return v if self.values.is_uniform(v, order.axis.dim) else None

    def _order(self, v: Var) -> _Sort | None:
        """The sort whose permutation `v` is."""
        found = self.companion(v, _Sorted)
        is_order = found and found.meaning.axis == _FIRST and v.shape[0] == v.elements
        return found.meaning.sort if found and is_order and self.values.is_range(found.var) else None

    def _inverse(self, v: Var) -> _Sort | None:
        """The sort that `v` undoes."""
        if not is_integer(v):
            return None
        while (flat := self.values.flat(v)) not in self._inverses:
            if (unwrapped := self.values.wrapped(flat)) is None:
                return None
            v = unwrapped
        return self._inverses[flat]

    def _sort(self, node: Node) -> bool:
        if node.op != "sort" or node.params["num_keys"] != 1:
            return False
        keys = node.inputs[0]
        if len(keys.shape) != 1 or not is_integer(keys):
            return False
        self.emit(node)
        if sort := self._order(keys):
            for v, result in zip(node.inputs, node.outputs):
                if twin := self._twin(v, _Sorted(sort)):
                    self.rename(result, twin)
                elif self.values.is_range(v):
                    self._inverses[self.values.flat(result)] = sort
            return True
        unstable = None if node.params["is_stable"] else node.outputs[0]
        order = _Sorted(self._inverse(keys) or _Sort(self.values.flat(keys), unstable))
        self.companions.update({v: Companion(u, order) for u, v in zip(node.inputs, node.outputs)})
        return True

    def _by_inverse(self, node: Node) -> bool:
        """Making the inverse as `zeros.at[order].set(arange(n))`, and indexing by it."""
        if node.op not in ("gather", "scatter", "scatter-add") or indexed_dims(node) != 1:
            return False
        (operand, indices, *updates), (out,) = node.inputs, node.outputs
        if indices.elements != operand.shape[0] or (node.op == "scatter" and node.params["update_jaxpr"]):
            return False
        if node.op == "scatter" and updates[0].shape == out.shape and (sort := self._order(indices)):
            if twin := self._twin(updates[0], _Sorted(sort)):
                self.rename(out, twin)
                return True
            self.emit(node)
            if len(out.shape) == 1 and self.values.is_range(updates[0]):
                self._inverses[out] = sort
            return True
        if not (sort := self._inverse(indices)):
            return False
        if node.op == "scatter":
            twin = self.compute(node, lambda y: lax.reshape(y, out.shape), *updates)
        elif not (twin := self._twin(operand, _Sorted(sort))) or out.dtype == bool:
            return False
        elif node.op == "gather":
            self.rename(out, self.compute(node, lambda x: lax.reshape(x, out.shape), twin))
            return True
        else:
            twin = self.compute(node, lambda x, y: lax.add(x, lax.reshape(y, out.shape)), twin, *updates)
        self.emit(node)
        self.companions[out] = Companion(twin, _Sorted(sort))
        return True

    def _no_collisions(self, node: Node) -> bool:
        """The derivative of `.at[i].set` scatters a positive tag for each update, to see which ones landed.

        Under a permutation each tag comes back where it started, and no entry is left at zero.
        """
        if node.op != "eq" or not is_integer(node.inputs[0]):
            return False
        values, (out,) = self.values, node.outputs
        for a, b in (node.inputs, node.inputs[::-1]):
            back = values.maker(a, "gather")
            there = values.maker(back.inputs[0] if back else a, "scatter")
            if not there or indexed_dims(there) != 1 or there.params["update_jaxpr"]:
                continue
            operand, indices, tags = there.inputs
            if indices.elements != operand.shape[0] or not (self._order(indices) or self._inverse(indices)):
                continue
            if back:
                pairs = ((back.inputs[1], indices), (b, tags))
                is_proved = indexed_dims(back) == 1 and all(
                    values.origin(u) is values.origin(v) for u, v in pairs
                )
            else:
                is_proved = values.bounds(tags)[0] > values.bounds(b)[1]
            if is_proved:
                self.rename(out, self._filled(node, back is not None))
                return True
        return False

    def _filled(self, node: Node, value: bool) -> Var:
        return self.compute(node, lambda: lax.full(node.outputs[0].shape, value))

    def _row_by_row(self, node: Node) -> bool:
        if node.op not in _ROWS_ALIKE:
            return False
        for v in node.inputs:
            if found := self.companion(v, _Sorted):
                sort, axis = found.meaning
                if any(self._on_twins(node, slicing, sort) for slicing in follow(node, v, axis)):
                    return True
        return False

    def _on_twins(self, node: Node, slicing: Slicing, sort: _Sort) -> bool:
        """Runs `node` on twins, if every operand that `slicing` finds rows in has one."""
        twins = [
            self._twin(v, _Sorted(sort, axis)) if axis else v for v, axis in zip(node.inputs, slicing.inputs)
        ]
        if None in twins:
            return False
        params = dict(node.params)
        if "indices_are_sorted" in params:
            params["indices_are_sorted"] = False
        if slicing.reduce:
            self._add(node.replace(inputs=twins, params=params))
            return True
        self.emit(node)
        made = self._add(node.replace(inputs=twins, outputs=[v.like() for v in node.outputs], params=params))
        for v, twin, axis in zip(node.outputs, made, slicing.outputs):
            if axis:
                self.companions[v] = Companion(twin, _Sorted(sort, axis))
        return True

    def _find_counts(self, node: Node, v: Var) -> None:
        if v in self.companions:
            return
        if ids := counted(v, self.values):
            self.companions[v] = Companion(self.compute(node, jnp.ravel, ids), _Counts())
        elif (sizes := repeated_sizes(node, self.values)) and (counts := self.companion(sizes, _Counts)):
            self._repeat(node, v, counts.var, sizes.elements)

    def _repeat(self, node: Node, v: Var, ids: Var, groups: int) -> None:
        """`v` is one more than the sorted `ids`. `jnp.repeat` puts rows past the last group in it."""
        if ids.shape == v.shape and all(is_integer(u) and jnp.iinfo(u.dtype).max >= groups for u in (ids, v)):
            twin = self.compute(node, lambda x: jnp.minimum(x, groups - 1).astype(v.dtype) + 1, ids)
            self.companions[v] = Companion(twin, _Sorted(_Sort(self._keys(ids)[-1])))

    def _keys(self, ids: Var) -> list[Var]:
        """The keys that put `ids` in order. `bincount` counts a negative key as 0."""
        flat = self.values.flat(ids)
        return [flat, self.values.flat(self.values.clipped(flat) or flat)]

    def _ragged_dot(self, node: Node) -> bool:
        if node.op != ragged.RAGGED_DOT or not (counts := self.companion(node.inputs[2], _Counts)):
            return False
        (left, _, sizes), (out,) = node.inputs, node.outputs
        numbers = node.params["ragged_dot_dimension_numbers"]
        dims = ragged.row_dims(numbers)
        is_batched = bool(numbers.dot_dimension_numbers[1][0])
        counts_every_row = counts.var.elements == left.shape[dims[0]]
        if is_batched or node.params["group_offset"] is not None or not counts_every_row:
            return False
        if not (sort := self._sort_of(counts.var, node.inputs[:2])):
            return False
        twins = [v if d is None else self._twin(v, _Sorted(sort, Axis(d))) for v, d in zip(node.inputs, dims)]
        params = {**node.params, "primitive": node.primitive, "groups": sizes.elements}
        routed = node.replace(
            op=ragged.ROUTED_DOT, inputs=[*twins, counts.var], params=params, primitive=None
        )
        if None in twins:
            return False
        if dims[1] is not None:
            self.emit(routed)
            self.products.append((None, out))
            return True
        twin = out.like()
        self.emit(node)
        self.emit(routed.replace(outputs=[twin]))
        (slicing,) = follow(routed, counts.var, _FIRST)
        self.companions[out] = Companion(twin, _Sorted(sort, slicing.outputs[0] or _FIRST))
        self.products.append((out, twin))
        return True

    def _sort_of(self, ids: Var, operands: Sequence[Var]) -> _Sort | None:
        """The sort of one of `operands`, if it sorts `ids`."""
        sorts = (found.meaning.sort for v in operands if (found := self.companion(v, _Sorted)))
        return next((sort for sort in sorts if sort.keys in self._keys(ids)), None)

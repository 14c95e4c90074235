"""Running the work on a slice of a wide value at that value's whole length.

    losses = entropy(logits[:, :-1], labels)    ->    losses = entropy(logits, pad(labels))[:, :-1]
    d_logits = d_soft + pad(d_hard)             ->    d_logits = d_soft + where(position < n - 1, d_hard, 0)

Logits that are read whole and shifted, or under several shifts, then have one length, so one loop makes them
once for all their readers. The added rows mean nothing and may hold anything. They are selected away, never
multiplied by zero, before any sum over rows.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Graph, Node, Phase, Var, kinds, phase, prune, tied_values
from autofit.graph.axes import Axis, Slicing, follow
from autofit.rewrite.split._partials import identity
from autofit.rewrite.split._resize import resized
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.tiles._find import WIDER, size
from autofit.rewrite.tiles._positions import from_positions
from autofit.rewrite.tiles._regions import statistics
from autofit.rewrite.tiles._written import written_as

_PARTING, _JOINING = ("slice", "split"), ("pad", "concatenate")
# What treats a row alike wherever it lies, unless it reads a key.
_ROW_BY_ROW = kinds.LIGHT | kinds.ORDERING | {"dot_general", "scatter-add"}
# The most operations that are made again, at another offset, for one reader.
_MOST_REMADE = 64


class _Frame(NamedTuple):
    """An axis of `length` rows, in which a value's own rows begin at `start`. They may overhang its ends."""

    start: int
    length: int

    def moved(self, by: int) -> "_Frame":
        return _Frame(self.start + by, self.length)


def at_whole_length(graph: Graph, wide: Collection[Var]) -> Graph:
    """`graph`, where `wide` values keep the length of their rows, and only narrow ones are cut or padded."""
    lengthener = _Lengthener(graph, wide)
    for node in graph.nodes:
        lengthener.add(node)
    return prune(graph.with_nodes(lengthener.nodes))


def is_read_in_several_ways(graph: Graph, wide: Collection[Var]) -> bool:
    """Whether the forward pass takes different rows of `wide` values, or some rows and also all of them."""
    readers = [n for n in graph.nodes if any(v in wide for v in n.inputs) and phase(n) is not Phase.BACKWARD]
    cuts = [node for node in readers if node.op in _PARTING and _starts(node, _row_dim(node))]
    lengths = {node.inputs[0].elements for node in cuts}
    whole = [n for n in readers if n.op in kinds.REDUCTIONS and n.inputs[0].elements in lengths]
    return sum(len(node.outputs) for node in cuts) + bool(whole) > 1


def shifted_elements(graph: Graph, width: int) -> int:
    """The size of the values, about as large as `width`, whose rows are cut or padded."""
    shifts = (_longest(node) for node in graph.nodes if _starts(node, _row_dim(node)))
    return sum(size(v) for v in shifts if WIDER * size(v) > width)


def _longest(node: Node) -> Var:
    return node.inputs[0] if node.op in _PARTING else node.outputs[0]


def _row_dim(node: Node) -> int | None:
    """The tokens of the logits that `node` cuts or pads: the longest dimension but the last."""
    if node.op not in _PARTING + _JOINING:
        return None
    shape = _longest(node).shape
    return max(range(len(shape) - 1), key=shape.__getitem__, default=None)


def _starts(node: Node, dim: int | None) -> Sequence[int]:
    """Where each short value begins in the long one, if `node` parts or joins runs of rows along `dim`."""
    if dim is None or node.op not in _PARTING + _JOINING or _longest(node).aval.sharding.spec[dim]:
        return ()
    params, shorts = node.params, node.outputs if node.op in _PARTING else node.inputs
    if shorts[0].shape[dim] == _longest(node).shape[dim] or not all(v.elements for v in shorts):
        return ()
    if node.op == "slice":
        return [params["start_indices"][dim]] if not params["strides"] or params["strides"][dim] == 1 else ()
    if node.op == "pad":
        low, high, between = params["padding_config"][dim]
        return [low] if low >= 0 and high >= 0 and not between else ()
    return list(accumulate((v.shape[dim] for v in shorts[:-1]), initial=0))


class _Lengthener:
    def __init__(self, graph: Graph, wide: Collection[Var]) -> None:
        self.makers, self.wide, self.nodes = graph.producers(), wide, list[Node]()
        self.readers = graph.consumers()
        # A loop makes all these for itself, and could not cut their padding.
        self.inside = {*wide, *from_positions(graph), *(node.outputs[0] for node in statistics(graph, wide))}
        # A second copy of these could round, and so decide, differently.
        self.once = tied_values(graph)
        # The frame in which a short value is now made, and each value's stand-in for a frame.
        self.homes: dict[Var, tuple[Axis, _Frame]] = {}
        self.framed: dict[tuple[Var, Axis, _Frame], Var] = {}
        self.padded: dict[tuple[tuple[int, ...], int], list[_Frame]] = {}
        for node in graph.nodes:
            if node.op == "pad" and node.outputs[0] in wide and (dim := _row_dim(node)) is not None:
                frames = [_Frame(start, node.outputs[0].shape[dim]) for start in _starts(node, dim)]
                self.padded.setdefault((node.inputs[0].shape, dim), []).extend(frames)

    def add(self, node: Node) -> None:
        self.left = _MOST_REMADE
        dim = _row_dim(node)
        if dim is None or not (starts := _starts(node, dim)) or _longest(node) not in self.wide:
            self._add_row_by_row(node)
        elif node.op in _PARTING:
            self._add_parts(node, dim, starts)
        else:
            rows, frame = node.outputs[0].shape[dim], self._home(node.inputs[0], dim).moved(-starts[0])
            if frame.start < 0 or frame.start + rows > frame.length:
                frame = _Frame(0, rows)
            self._replace(node, [(Axis(dim), frame)], [self._joined(node, dim, frame)])

    def _add_parts(self, node: Node, dim: int, starts: Sequence[int]) -> None:
        frame, (part, *others) = self._home(node.inputs[0], dim), node.outputs
        if not others and part not in self.wide:  # A few rows, which are made again on their own.
            (short,) = self._parts(node, dim, _Frame(-starts[0], part.shape[dim]))
            return self.nodes.append(node.helper("copy", [short], [part]))
        # A teacher's rows go where those of its student lie, which the padding of their gradient shows.
        padded = self.padded.get((part.shape, dim), [])
        is_read_once = len(self.readers[node.inputs[0]]) == 1 and node.inputs[0] not in self.homes
        if is_read_once and not others and padded and frame.moved(starts[0]) not in padded:
            # They are made again there, and a tie must not find the first copy on its other side.
            moved = self._parts(node, dim, padded[0].moved(-starts[0]))
            return self._replace(node, [(Axis(dim), padded[0])], moved)
        self.nodes.append(node)
        return self._settle(
            node, [(Axis(dim), frame.moved(at)) for at in starts], self._parts(node, dim, frame)
        )

    def _home(self, v: Var, dim: int) -> _Frame:
        axis, frame = self.homes.get(v, (None, None))
        return frame if frame and axis == Axis(dim) else _Frame(0, v.shape[dim])

    def _add_row_by_row(self, node: Node) -> None:
        """Adds `node` in the frame of its largest operand that has one, if it can run there."""
        first = max((v for v in node.inputs if v in self.homes), key=size, default=None)
        is_wide = any(v in self.wide for v in (*node.inputs, *node.outputs))
        if first is None or not (is_wide or node.op in kinds.LIGHT):
            return self.nodes.append(node)
        axis, frame = self.homes[first]
        slicing = _slicing(node, first, axis)
        if slicing is None or (slicing.reduce and not (is_wide and self.once.isdisjoint(node.outputs))):
            return self.nodes.append(node)
        results = self._run(node, slicing, frame)
        if slicing.reduce:
            self.nodes[-1] = self.nodes[-1].replace(outputs=node.outputs)
        else:
            self._replace(node, [(axis, frame) for axis in slicing.outputs if axis], results)
        return None

    def _settle(self, node: Node, homes: Sequence[tuple[Axis, _Frame]], results: Sequence[Var]) -> None:
        for v, (axis, frame), result in zip(node.outputs, homes, results, strict=True):
            if frame != _Frame(0, axis.rows(v)):
                self.homes[v], self.framed[v, axis, frame] = (axis, frame), result

    def _replace(self, node: Node, homes: Sequence[tuple[Axis, _Frame]], results: Sequence[Var]) -> None:
        """Cuts each result of `node` out of its long stand-in, for whatever still reads it short."""
        self._settle(node, homes, results)
        for v, (axis, frame), result in zip(node.outputs, homes, results):
            if v in self.homes:
                self._reframed(result, axis, _Frame(-frame.start, axis.rows(v)), node)
            self.nodes[-1] = self.nodes[-1].replace(outputs=[v])

    def _in(self, v: Var, axis: Axis, frame: _Frame, like: Node) -> Var:
        """The stand-in for `v` in `frame`. What a loop would make is made from its operands' stand-ins."""
        if frame == _Frame(0, axis.rows(v)):
            return v
        if (key := (v, axis, frame)) not in self.framed:
            self.framed[key] = self._remade(v, axis, frame) or self._reframed(v, axis, frame, like)
        return self.framed[key]

    def _remade(self, v: Var, axis: Axis, frame: _Frame) -> Var | None:
        if not self.left or v not in self.inside or v in self.once:
            return None
        self.left -= 1
        node = self.makers[v]
        index = node.outputs.index(v)
        if node.op == "iota" and node.params["dimension"] == axis.dim:
            return self._write(lambda: _positions(v, axis, frame), [], node)
        if axis.is_plain and (starts := _starts(node, axis.dim)):
            if node.op in _JOINING:
                return self._joined(node, axis.dim, frame)
            return self._parts(node, axis.dim, frame.moved(-starts[index]))[index]
        slicing = _slicing(node, v, axis)
        return self._run(node, slicing, frame)[index] if slicing else None

    def _run(self, node: Node, slicing: Slicing, frame: _Frame) -> Sequence[Var]:
        """The results of `node` on all the rows of `frame`."""

        def operand(v: Var, axis: Axis) -> Var:
            long = self._in(v, axis, frame, node)
            if not slicing.reduce:
                return long
            fill = np.asarray(identity(slicing.reduce, v.dtype), v.dtype)
            return self._write(lambda x: _within(x, fill, axis, frame, axis.rows(v)), [long], node)

        inputs = [operand(v, axis) if axis else v for v, axis in zip(node.inputs, slicing.inputs)]
        rows = Rows(frame.length, 1, 0, frame.length)
        pairs = zip(node.outputs, slicing.outputs)
        outputs = [v.like(shape=rows.shape(v.shape, axis)) if axis else v.like() for v, axis in pairs]
        self.nodes.append(node.replace(inputs=inputs, outputs=outputs, params=resized(node, slicing, rows)))
        return outputs

    def _parts(self, node: Node, dim: int, frame: _Frame) -> list[Var]:
        """The results of a slice or a split whose operand is in `frame`, cut along other dimensions only."""
        long = self._in(node.inputs[0], Axis(dim), frame, node)
        (v, *_), (part, *_) = node.inputs, node.outputs
        if v.elements // v.shape[dim] == part.elements // part.shape[dim]:
            return [long] * len(node.outputs)
        starts, limits = list(node.params["start_indices"]), list(node.params["limit_indices"])
        starts[dim], limits[dim] = 0, frame.length
        return [self._write(lambda x: lax.slice(x, starts, limits, node.params["strides"]), [long], node)]

    def _joined(self, node: Node, dim: int, frame: _Frame) -> Var:
        """The result of a pad or a concatenation in `frame`, as a choice among its operands."""
        axis = Axis(dim)
        parts = [(v, frame.moved(start)) for v, start in zip(node.inputs, _starts(node, dim))]
        longs = [self._in(v, axis, at, node) for v, at in parts]

        def padded(x: Any, fill: Any) -> Any:
            edges = list(node.params["padding_config"])
            edges[dim] = (0, 0, 0)
            x = lax.pad(x, fill, edges) if any(map(any, edges)) else x
            return _within(x, fill, axis, parts[0][1], node.inputs[0].shape[dim])

        def concatenated(result: Any, *others: Any) -> Any:
            for x, (v, at) in zip(others, parts[1:]):
                result = _within(x, result, axis, at, v.shape[dim])
            return result

        if node.op == "pad":
            return self._write(padded, [*longs, node.inputs[1]], node)
        return self._write(concatenated, longs, node)

    def _reframed(self, v: Var, axis: Axis, frame: _Frame, like: Node) -> Var:
        """`v` itself, padded or cut to `frame`."""
        rows, dim = axis.rows(v), axis.dim
        before, after = v.shape[:dim], v.shape[dim + 1 :]

        def reframed(x: Any) -> Any:
            x = x if axis.outer == 1 else x.reshape(*before, axis.outer, -1, *after)
            edges = [(0, 0, 0)] * x.ndim
            low, high = frame.start, frame.length - frame.start - rows
            edges[-1 - len(after)] = (low * axis.inner, high * axis.inner, 0)
            return lax.pad(x, np.zeros((), x.dtype), edges).reshape(*before, -1, *after)

        def repeated(x: Any) -> Any:
            return jnp.broadcast_to(x, (*before, frame.length, *after))

        return self._write(repeated if v.shape[dim] == 1 else reframed, [v], like)

    def _write(self, fn: Callable[..., Any], inputs: Sequence[Var], like: Node) -> Var:
        nodes = written_as(fn, inputs, like)
        self.nodes += nodes
        return nodes[-1].outputs[0] if nodes else inputs[0]


def _within(x: Any, other: Any, axis: Axis, frame: _Frame, rows: int) -> Any:
    """`x` on the `rows` that it has in `frame`, and `other` on the rest."""
    shape = [length if dim == axis.dim else 1 for dim, length in enumerate(x.shape)]
    row = lax.broadcasted_iota(np.int32, (axis.outer, frame.length, axis.inner), 1).reshape(shape)
    return jnp.where((row >= frame.start) & (row < frame.start + rows), x, other)


def _positions(iota: Var, axis: Axis, frame: _Frame) -> Any:
    """In `frame`, an `iota` that counts along `axis`."""
    outer, row, inner = (
        lax.broadcasted_iota(np.int32, (axis.outer, frame.length, axis.inner), d) for d in range(3)
    )
    counts = ((outer * axis.rows(iota) + row - frame.start) * axis.inner + inner).ravel()
    shape = (*iota.shape[: axis.dim], len(counts), *iota.shape[axis.dim + 1 :])
    return lax.broadcast_in_dim(counts.astype(iota.dtype), shape, (axis.dim,))


def _slicing(node: Node, v: Var, axis: Axis) -> Slicing | None:
    """How `node` runs on the rows of `v`, if it gives the same for them in any frame.

    Random bits depend on the row's number. One row looks like a window of one entry, which does not grow.
    """
    has_keys = any(jax.dtypes.issubdtype(u.dtype, jax.dtypes.extended) for u in (*node.inputs, *node.outputs))
    if node.op not in _ROW_BY_ROW or has_keys or axis.rows(v) == 1:
        return None
    for slicing in follow(node, v, axis):
        pairs = zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs))
        is_sharded = any(u.aval.sharding.spec[at.dim] for u, at in pairs if at)
        if not is_sharded and (node.op != "scatter-add" if slicing.reduce else all(slicing.outputs)):
            return slicing
    return None

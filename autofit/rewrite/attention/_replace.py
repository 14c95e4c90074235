"""The nodes that give one attention's ends from a kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autofit import _compat as compat
from autofit.graph import Node, Var, from_jaxpr, place
from autofit.rewrite.attention._calls import FORWARD, backward_p, call_of, forward_p, uncentred
from autofit.rewrite.attention._find import KEPT, Attention
from autofit.rewrite.attention._identity import BIAS, COTANGENT, KEY, OUTPUT, QUERY, VALUE
from autofit.rewrite.attention._libraries import KERNELS
from autofit.rewrite.attention._masks import Extra, Masks
from autofit.rewrite.attention._terms import MOVES, Atom, NotFusedError, Term, atoms, only_rounds

Layout = Sequence[Sequence[Atom]]
_GRADIENTS = QUERY, KEY, VALUE, BIAS


class Replacement:
    """With `rounds`, the user allows bfloat16.

    Attributes:
      nodes: The new nodes, by the node that they are to come before.
      names: The new value for each end.

    Raises:
      NotFusedError: If the kernel cannot run it, or would round where the step does not.
    """

    def __init__(self, found: Attention, kernel: str, rounds: bool) -> None:
        assert found.reading is not None
        self._found, self._roles, reading = found, {VALUE: found.roles[KEY]} | found.roles, found.reading
        self._dtype = _short_type(found, self._roles, rounds)
        masks = Masks(found.index, found.sides[1], found.sides[2], first=bool(reading.biases))
        parts = tuple(
            masks.joined(mask, *hiding) for mask, hiding in zip(reading.formula.masks, reading.hiding)
        )
        biases = [Extra(term, masks.along(term), functools.partial(_times, f)) for term, f in reading.biases]
        self._lay_out(masks.positions)
        formula = dataclasses.replace(reading.formula, masks=parts, zeroes_hidden=found.zeroes_hidden)
        self._params = {"kernel": kernel, "formula": formula}
        self.nodes: dict[Node, list[Node]] = {}
        self.names: dict[Var, Var] = {}
        ends = {term: name for term, name in found.ends.items() if name == OUTPUT}
        self._first = min(_makers(ends or found.ends), key=found.index.order.__getitem__)
        operands = self._operands(biases, masks.extras)
        call = call_of(FORWARD, operands, self._params)
        if min(call.shape[2:]) == 1:
            raise NotFusedError("it has only one query, or one key")
        if why := KERNELS[kernel].why_not(call):
            raise NotFusedError(f"{KERNELS[kernel].title} {why}")
        self._saved = self._forward(operands)
        if ends:
            output = self._write(uncentred, self._saved, self._first, found.product)
            self._name(ends, output * len(ends), self._first, found.product)
        if ends := {term: name for term, name in found.ends.items() if name != OUTPUT}:
            self._backward(operands, ends)

    def keeping(self) -> list[Node]:
        """The product, tied to the forward pass's results for a backward pass that lies in another body."""
        product = self._found.product
        scores, (tied,) = product.outputs[0].like(), product.outputs
        inputs = [scores, self._roles[VALUE].var, *self._saved]
        return [product.replace(outputs=[scores]), product.helper(KEPT, inputs, [tied], call=self._signature)]

    def _lay_out(self, positions: Sequence[Atom]) -> None:
        """Any choice of batch, heads and positions is right. This one is likeliest to need no transpose."""
        shared, queries, keys = self._found.sides
        order = atoms(self._roles[QUERY].dims)
        positions = atoms(positions or sorted(queries, key=lambda dim: dim.size)[-1:])
        groups = [atom for atom in atoms(queries) if atom not in positions]
        shared = sorted(shared, key=lambda dim: min(map(order.index, atoms([dim])), default=-1))
        has_heads = len(shared) > 1 or order[:1] == positions[:1]
        batch, heads = (shared[:-1], shared[-1:]) if has_heads else (shared, [])
        self._by_query, self._by_key = [batch, positions, [*heads, *groups]], [batch, keys, heads]
        self._by_pair = [batch, [*heads, *groups], positions, keys]
        if any(len(term.width) != 1 for term in self._roles.values()):
            raise NotFusedError("its heads are not vectors")
        if any(t.var.sharded_over(d) for t in self._roles.values() for d in _holding(t, [*positions, *keys])):
            raise NotFusedError("the step shards its sequence. Leave that to `placement`")

    def _layout(self, role: str, term: Term) -> Layout:
        return (
            self._by_pair
            if role == BIAS
            else [*(self._by_key if role in (KEY, VALUE) else self._by_query), term.width]
        )

    def _input(self, role: str, x: Any) -> Any:
        term = self._roles[role]
        return _arranged(x.astype(self._dtype), term.dims, self._layout(role, term))

    def _extra(self, extra: Extra, x: Any) -> Any:
        along = set(atoms(extra.along))
        layout = [[] if along.isdisjoint(atoms(dims)) else dims for dims in self._by_pair]
        return extra.make(_arranged(x, extra.term.dims, layout))

    def _operands(self, biases: Sequence[Extra], others: Sequence[Extra]) -> list[Var]:
        roles, extras = (QUERY, KEY, VALUE), [*biases, *others]

        def arrange(*xs: Any) -> list[Any]:
            made = list(map(self._extra, extras, xs[3:]))
            bias = [functools.reduce(_wide_sum, made[: len(biases)])] if biases else []
            return [*map(self._input, roles, xs), *bias, *made[len(biases) :]]

        inputs = [*(self._roles[role].var for role in roles), *(extra.term.var for extra in extras)]
        return self._write(arrange, inputs, self._first, self._found.product)

    def _forward(self, operands: Sequence[Var]) -> Sequence[Var]:
        found, value = self._found, self._roles[VALUE]
        places = [_holding(value, dims) for dims in self._by_key]
        self._signature = self._params, [v.shape for v in operands], places
        kept = found.kept
        if kept and kept.params["call"] == self._signature and found.index.same(kept.inputs[1], value.var):
            return kept.inputs[2:]
        return self._write(
            functools.partial(forward_p.bind, **self._params), operands, self._first, found.product
        )

    def _backward(self, operands: Sequence[Var], ends: dict[Term, str]) -> None:
        def run(*xs: Any) -> Any:
            cotangent = self._input(COTANGENT, xs[-1])
            return backward_p.bind(*xs[:-1], cotangent, **self._params, gives_bias=BIAS in ends.values())

        first = min(_makers(ends), key=self._found.index.order.__getitem__)
        gradients = self._write(run, [*operands, *self._saved, self._roles[COTANGENT].var], first, first)
        self._name(ends, [gradients[_GRADIENTS.index(role)] for role in ends.values()], first, first)

    def _name(self, ends: dict[Term, str], results: Sequence[Var], before: Node, like: Node) -> None:
        def restored(term: Term, x: Any) -> Any:
            dims = [
                Atom(math.prod(a.size for a in g), parts=tuple(g)) for g in self._layout(ends[term], term)
            ]
            x = _arranged(x, dims, [[dim] for dim in term.dims]).astype(term.var.dtype)
            sharding = term.var.aval.sharding
            return x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)

        new = self._write(lambda *xs: list(map(restored, ends, xs)), results, before, like)
        self.names.update(zip((term.var for term in ends), new))

    def _write(self, fn: Callable[..., Any], inputs: Sequence[Var], before: Node, like: Node) -> list[Var]:
        try:
            with like.context.manager:
                jaxpr = jax.make_jaxpr(fn)(*(v.aval for v in inputs))
        except compat.sharding_type_error() as error:
            raise NotFusedError("its sharding does not carry over to a kernel's layout") from error
        graph = place(from_jaxpr(jaxpr), [v.sharding for v in inputs])
        graph = graph.rewired(dict(zip(graph.inputs, inputs)))
        self.nodes.setdefault(before, []).extend(node.replace(source=like.source) for node in graph.nodes)
        return list(graph.outputs)


def _makers(terms: Iterable[Term]) -> list[Node]:
    return [term.node for term in terms if term.node]


def _holding(term: Term, dims: Sequence[Atom]) -> list[int]:
    """The dimensions of `term` that begin with one of these atoms."""
    return [d for atom in atoms(dims) for d, dim in enumerate(term.dims) if atoms([dim])[:1] == [atom]]


def _times(factor: float, x: Any) -> Any:
    return x if factor == 1 else factor * x.astype(jnp.float32)


def _wide_sum(a: Any, b: Any) -> Any:
    return a.astype(jnp.float32) + b


def _arranged(x: Any, dims: Sequence[Atom], layout: Layout) -> Any:
    """`x` with a dimension for each run of atoms. It is constant along those that it loses or gains."""
    wanted = [atom for run in layout for atom in atoms(run)]
    x = x.reshape([atom.size for atom in atoms(dims)])
    for axis, atom in reversed(list(enumerate(atoms(dims)))):
        x = x if atom in wanted else lax.index_in_dim(x, 0, axis, keepdims=False)
    have = [atom for atom in atoms(dims) if atom in wanted]
    places = sorted(map(wanted.index, have))
    x = lax.transpose(x, [have.index(wanted[place]) for place in places])
    x = lax.broadcast_in_dim(x, [atom.size for atom in wanted], places)
    lengths = [math.prod(atom.size for atom in run) for run in layout]
    return x.reshape([length for length in lengths if length > 1]).reshape(lengths)


def _short_type(found: Attention, roles: dict[str, Term], rounds: bool) -> Any:
    """The 16-bit type to run in. Unless the user `rounds`, the step must round wherever a kernel does."""
    index, terms = found.index, [*found.inside.values(), *found.ends]

    def origin(v: Var) -> Any:
        node = index.makers.get(index.source(v))
        is_copy = v.dtype.itemsize > 2 and node and (node.op in MOVES or only_rounds(node))
        return origin(node.inputs[0]) if node and is_copy else v.dtype

    def is_rounded(v: Var) -> bool:
        if v.dtype.itemsize == 2 or v in found.outputs:
            return v.dtype.itemsize == 2
        readers = (node for node in index.readers.get(v, ()) if found.inside.keys().isdisjoint(node.outputs))
        return all((n.op in MOVES or only_rounds(n)) and is_rounded(*n.outputs) for n in readers)

    products = sorted(
        (t for t in terms if t.op == "dot_general"), key=lambda t: index.order[index.makers[t.var]]
    )
    for node in _makers(products):
        least = min(origin(v).itemsize for v in node.inputs)
        if least > 4 or (least == 4 and node.params["precision"]):
            raise NotFusedError("its products ask for more than 16 bits of precision")
    dtype, *others = {origin(term.var) for term in roles.values()}
    weights = [t.var for term in products for t in index.operands(term) if t.is_inside and not t.width]
    outputs = [term.var for term, name in found.ends.items() if name == OUTPUT]
    if dtype.itemsize == 2 and not others and weights[0].dtype == dtype and all(map(is_rounded, outputs)):
        return dtype
    if not rounds:
        raise NotFusedError(
            "its operands, weights and output are not all in 16 bits. Cast them, or pass "
            'precision="allow-bf16"'
        )
    return jnp.bfloat16

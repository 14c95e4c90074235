"""From a jaxpr to a graph: calls are inlined, and dead code is dropped."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit.graph import regions
from autofit.graph._equinox import CHECKS, LOCKSTEP, implementation, is_lockstep, only_raises
from autofit.graph._ir import BARRIER, Const, Graph, Node, Var
from autofit.graph._prune import prune
from autofit.graph._source import called_from

MAX_NODES = 2_000_000

# Inlining drops a custom derivative rule. That is safe because a rewritten graph is never differentiated.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_vmap_call": "call",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}
# These only guide differentiation. `pvary` is one because bodies are rebuilt with `check_vma=False`.
_IDENTITIES = {"name", "stop_gradient", "pvary"}


def trace(fn: Callable[..., Any], *args: Any) -> Graph:
    """The graph of `fn` on pytrees of arrays or of their shapes."""
    return from_jaxpr(jax.make_jaxpr(fn)(*args))


def from_jaxpr(jaxpr: Any) -> Graph:
    return prune(_Importer().graph(jaxpr))


def inner_graphs(node: Node) -> Sequence[Graph]:
    """A node's bodies, or what an opaque one is known to run. The latter can be costed, but not rewritten."""
    if node.bodies or node.op not in ("cond", "custom_linear_solve"):
        return node.bodies
    return [from_jaxpr(jaxpr) for jaxpr in jax.tree.leaves(dict(node.params)) if compat.is_jaxpr(jaxpr)]


def is_callback(op: str) -> bool:
    return "callback" in op or op == "debug_print"


def _calls_out(eqn: Any) -> bool:
    if is_callback(eqn.primitive.name) or eqn.primitive.name == "rng_uniform":
        return not only_raises(eqn)
    return any(_calls_out(inner) for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)


def _is_direct_solve(eqn: Any) -> bool:
    """An iterative solver stays one call, so that bf16 cannot round the products that it converges by."""
    return eqn.primitive.name == "custom_linear_solve" and not _has_loop(eqn.params["jaxprs"].solve)


def _has_loop(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in ("while", "scan") or any(map(_has_loop, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _is_inlinable(eqn: Any) -> bool:
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _CALLS
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    inner = eqn.params["jaxpr"]
    pairs = zip((*eqn.invars, *eqn.outvars), (*inner.in_avals, *inner.out_avals))
    reshards = any(_explicit_axes(v.aval) != _explicit_axes(aval) for v, aval in pairs)
    # Outside `set_mesh`, an explicit output sharding may show in no type.
    reshards |= any(
        isinstance(s, jax.NamedSharding)
        and not s.mesh.auto_axes
        and aval.sharding.mesh.empty
        and any(s.spec.partitions)
        for s, aval in zip(eqn.params["out_shardings"], inner.out_avals)
    )
    return not reshards and all(layout is None for layout in layouts)


def _explicit_axes(aval: Any) -> list[tuple[int, Any]]:
    spec = aval.sharding.spec.partitions if hasattr(aval, "sharding") else ()
    return [(dim, entry) for dim, entry in enumerate(spec) if entry]


class _Importer:
    def __init__(self) -> None:
        self.count = 0

    def graph(self, jaxpr: Any, caller: Any = None) -> Graph:
        inputs = [Var(compat.unchecked_type(v.aval)) for v in compat.open_jaxpr(jaxpr)[0].invars]
        nodes: list[Node] = []
        return Graph(inputs, nodes, self.inline(jaxpr, inputs, nodes, caller))

    def inline(self, closed: Any, args: Sequence[Var], nodes: list[Node], caller: Any) -> list[Var]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env: dict[Any, Var] = {v: Const(v.aval, value) for v, value in zip(jaxpr.constvars, consts)}
        env.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Var:
            return Const(atom.aval, atom.val) if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.eqns:
            source = eqn.source_info if caller is None else called_from(caller, eqn.source_info)
            outputs = self.equation(eqn, [read(atom) for atom in eqn.invars], source, nodes)
            if is_lockstep(eqn, jaxpr):
                nodes[-1].op = LOCKSTEP[eqn.primitive.name]
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, eqn: Any, inputs: list[Var], source: Any, nodes: list[Node]) -> Any:
        op, params = eqn.primitive.name, eqn.params
        if op in _IDENTITIES or op in CHECKS:
            return inputs
        if (composite := implementation(eqn)) is not None:
            return self.inline(composite, inputs, nodes, source)
        effectful = compat.has_side_effects(eqn)
        node = Node(op, inputs, [], params, eqn.primitive, source, eqn.ctx, effectful=effectful)
        if _is_inlinable(eqn):
            return self.call(node, nodes)
        if _is_direct_solve(eqn):
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            args = [*inputs[start : start + counts.solve], *inputs[sum(counts) :]]
            return self.inline(params["jaxprs"].solve, args, nodes, source)
        self.count += 1
        if self.count > MAX_NODES:
            raise InputError(
                f"The step has more than {MAX_NODES:,} operations, which is more than autofit plans for. "
                "A Python loop is probably being unrolled: write it with jax.lax.scan."
            )
        node.outputs = [Var(compat.unchecked_type(v.aval)) for v in eqn.outvars]
        node.repeatable = not effectful and not _calls_out(eqn)
        if op in regions.RULES and (loaded := regions.RULES[op].load(eqn)):
            node.params, jaxprs = loaded
            caller = source.replace(name_stack=source.name_stack[:0])  # A body's scopes start at its node.
            node.bodies = tuple(self.graph(jaxpr, caller) for jaxpr in jaxprs)
        nodes.append(node)
        return node.outputs

    def call(self, node: Node, nodes: list[Node]) -> list[Var]:
        jaxpr, inputs = node.params[_CALLS[node.op]], list(node.inputs)
        if node.op == "remat2" and node.params["differentiated"]:
            # The user's own checkpoint becomes what JAX lowers it to.
            wanted = node.params["prevent_cse"]
            wanted = wanted if isinstance(wanted, tuple) else [wanted] * len(inputs)
            held = {v: v.like() for v, hold in zip(inputs, wanted) if hold and not compat.is_ref(v.aval)}
            if held:
                nodes.append(node.helper(BARRIER, list(held), list(held.values())))
            inputs = [held.get(v, v) for v in inputs]
        if node.op != "jit":
            return self.inline(jaxpr, inputs, nodes, node.source)
        inputs = _constrain(node, inputs, node.params["in_shardings"], nodes)
        outputs = self.inline(jaxpr, inputs, nodes, node.source)
        return _constrain(node, outputs, node.params["out_shardings"], nodes)


def _constrain(call: Node, values: Sequence[Var], shardings: Sequence[Any], nodes: list[Node]) -> list[Var]:
    """An inner jit's shardings, as constraints."""
    result = list(values)
    for i, (v, sharding) in enumerate(zip(values, shardings)):
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.auto_axes:
            result[i] = v.like()
            nodes.append(call.helper("sharding_constraint", [v], [result[i]], sharding=sharding))
    return result

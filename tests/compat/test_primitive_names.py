"""A string that names no primitive matches nothing, and says nothing. So each is found in the source."""

import ast
import gc
import importlib
import pathlib
import re
from collections import defaultdict
from collections.abc import Collection

import jax
import pytest
from jax.extend.core import Primitive
from registry import jax_primitives

import autofit
from autofit.graph import LOCKSTEP, _evaluate
from autofit.rewrite.attention._find import KEPT
from autofit.rewrite.split._extremes import EXTREME_OPS
from autofit.rewrite.split._opaque import VOUCHED

ROOT = pathlib.Path(autofit.__file__).parent
# By the package's convention, these hold the name of a primitive, or several.
HOLDS_NAMES = re.compile(r"(.*\.)?ops?|.*primitive\.name")
LIBRARIES = ("equinox.internal", "lineax", "jax.experimental.pallas.tpu", "jax.experimental.pallas.triton")
# The primitives that some supported release lacks, under one that has them. That one checks its entry.
RELEASES = {
    "0.10.2": """box_get box_set call closed_call core_map debug_barrier_p log_extend log_read new_box
        new_log pbroadcast_done pbroadcast_start psum_start reduced_vary_cast_p shard_alike
        unreduced_psum_start unreduced_reduce_scatter_start vary_unreduced_cast_p""",
    "0.12.1": """acospi asinpi atan2pi atanpi cospi debug_barrier exp2m1 fma fmuladd log2 log2p1
        one_minus_square pbroadcast_dynamic pmax_scatter pmin_scatter polynomial program_order pxor
        random_gamma_grad random_poisson raw_bits reduced_vary_cast relayout sinpi tanpi unreduced_pmax
        unreduced_pmin vary_unreduced_cast""",
    "0.12.2": """compute_on_done dot_general_ext dynamic_update_slice_async_done
        dynamic_update_slice_async_start""",
}
# It is defined only where TensorFlow is installed.
NEEDS_TENSORFLOW = {"call_tf"}


def holds_names(node):
    if isinstance(node, ast.Tuple):
        return any(map(holds_names, node.elts))
    return isinstance(node, ast.Name | ast.Attribute) and bool(HOLDS_NAMES.fullmatch(ast.unparse(node)))


def functions_of_names(trees):
    """For each function that takes names, the slices of a call's arguments that are such."""
    found = defaultdict(list)
    for node in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        given = [arg.arg for arg in node.args.args if arg.arg != "self"]
        found[node.name] += [slice(i, i + 1) for i, arg in enumerate(given) if HOLDS_NAMES.fullmatch(arg)]
        if node.args.vararg and HOLDS_NAMES.fullmatch(node.args.vararg.arg):
            found[node.name].append(slice(len(given), None))
    return found


def matched(tree, functions):
    """The expressions that a name is compared with, is looked up in, or is given as."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ops=[ast.In()], comparators=[ast.Name(id="op")]):
                pass  # A part of a name.
            case ast.Compare(left=left, comparators=others) if any(map(holds_names, (left, *others))):
                yield from (left, *others)
            case ast.Subscript(value=table, slice=key) if holds_names(key):
                yield table
            case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[key, *_]) if holds_names(key):
                yield table
            case ast.Call(func=ast.Attribute(value=names, attr="isdisjoint")) if holds_names(names):
                yield from node.args
            case ast.Call(func=ast.Attribute(attr=called) | ast.Name(id=called)):
                yield from (arg for part in functions.get(called, ()) for arg in node.args[part])
            case ast.keyword(arg="op"):
                yield node.value


def strings(value):
    if isinstance(value, str):
        return set(value.split())
    return set().union(*map(strings, value)) if isinstance(value, Collection) else set()


def named_by(expression, namespace):
    """The strings in its value. If that depends on local variables, those in its parts."""
    try:
        return strings(eval(ast.unparse(expression), dict(namespace)))
    except (NameError, SyntaxError):
        if isinstance(expression, ast.Tuple | ast.Set | ast.Starred | ast.BinOp | ast.IfExp):
            parts = (part for part in ast.iter_child_nodes(expression) if isinstance(part, ast.expr))
            return set().union(*(named_by(part, namespace) for part in parts))
        return set()


@pytest.fixture(scope="module")
def mentioned():
    """Each name, with the modules that match it. The operations in `targets` are XLA's, not JAX's."""
    paths = [path for path in ROOT.rglob("*.py") if "targets" not in path.relative_to(ROOT).parts]
    trees = {path: ast.parse(path.read_text("utf-8")) for path in paths}
    functions, found = functions_of_names(trees.values()), defaultdict(set)
    for path, tree in trees.items():
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        for expression in matched(tree, functions | functions_of_names([tree])):
            for name in named_by(expression, vars(importlib.import_module(module))):
                found[name].add(module)
    return found


def test_every_name_that_is_matched_is_a_primitive(mentioned):
    assert {
        "scan",
        "cummax",
        "reduce_and",
        "remat2",
        "unvmap_any",
        "coo_spmm",
        "overwrite",
    } <= mentioned.keys()
    for library in LIBRARIES:
        importlib.import_module(library)
    jax_primitives()
    gc.unfreeze()  # Or it lists only what this module made.
    known = {each.name for each in gc.get_objects() if issubclass(type(each), Primitive)}
    assert strings(RELEASES.get(jax.__version__)) <= known
    known |= {*_evaluate._HELPERS, *LOCKSTEP.values(), *EXTREME_OPS, VOUCHED, KEPT}
    known |= strings(RELEASES.values()) | NEEDS_TENSORFLOW
    stale = [f"{name} in {', '.join(mentioned[name])}" for name in sorted(mentioned.keys() - known)]
    assert not stale, "\n".join(stale)

"""Compilations for TPUs, which share one isolated process."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from bertjax.kernels.backend import Backend
from bertjax.kernels.compiler import compile_with, options_for
from bertjax.kernels.cross_entropy import Vocabulary, cross_entropy, vocabulary_logits
from bertjax.plan.compiling import compile_step
from bertjax.plan.topologies import find_slice
from bertjax.sharding import rules
from bertjax.sharding.mesh import ROWS, make_mesh


def steps(cases):
    return [compile_step(config, 128, find_slice(name), slices) for config, name, slices in cases]


def probes(names):
    return {
        "slices": {name: _described(name) for name in names},
        "logits": [_logits(spec) for spec in (None, jax.P(ROWS), jax.P())],
        "resharding": _resharding(),
        "short of memory": _short_of_memory(),
    }


def _shape(mesh, shape, *axes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P(*axes)))


def _described(name):
    devices = find_slice(name).devices()
    mesh = make_mesh(f"fsdp={min(8, len(devices))}", devices)
    options = options_for(devices[0])
    lowered = jax.jit(jnp.sum).lower(_shape(mesh, (mesh.size, 8), ROWS))
    taken = compile_with(lowered, options | {"xla_tpu_no_such_option": True})[1]
    return len(devices), devices[0].device_kind, bool(options) and taken == options


def _logits(spec):
    """The loss over 4 x 24 x 384 logits, which `spec` lays out in place of the real rule."""
    mesh = make_mesh("tensor=2", find_slice("v4-8").devices())

    def loss(features, table, labels):
        backend = Backend(jnp.bfloat16, place=functools.partial(rules.place, mesh))
        logits = vocabulary_logits(features, Vocabulary(table), backend)
        if spec is not None:
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(mesh, spec))
        return cross_entropy(logits, labels).sum()

    features, labels = _shape(mesh, (4, 24, 32), ROWS), _shape(mesh, (4, 24), ROWS, dtype="int32")
    return jax.jit(loss).lower(features, _shape(mesh, (300, 32)), labels).compile().as_text()


def _resharding():
    """From rows over two axes to features over one of them."""
    mesh = make_mesh("fsdp=2,tensor=2", find_slice("v4-16").devices())
    result = NamedSharding(mesh, jax.P(None, None, "fsdp"))
    move = jax.jit(lambda x: 2 * jax.lax.with_sharding_constraint(x + 1, result))
    return move.lower(_shape(mesh, (16, 16, 128), ROWS)).compile().as_text()


def _short_of_memory():
    """Three arrays of 6 GiB, each read twice, on a chip of 16."""
    mesh = make_mesh("", find_slice("v5e-1").devices())

    def work(x, weights):
        total = jnp.float32(0)
        for large in 2 * [(x + n) @ weights for n in range(3)]:
            total = jnp.max(large * total + 1)
        return total

    inputs = _shape(mesh, (3 * 2**19, 128)), _shape(mesh, (128, 1024))
    return jax.jit(work).lower(*inputs).compile().as_text()

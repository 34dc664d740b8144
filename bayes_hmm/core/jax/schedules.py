"""Orders in which a GPU can take the steps of the scan. The steps themselves are `scan`'s."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import pytensor.tensor as pt
from jax import Array, lax
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.link.jax.ops import JAXOp
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import CAReduce

from bayes_hmm.core.scan import (
    RANKS,
    Carry,
    Chain,
    Schedule,
    Sweep,
    first_carry,
    pick,
    step,
    stored,
)
from bayes_hmm.core.semirings import Semiring

_BLOCK = 64
_UNROLL = 4  # Saves XLA from copying the carry at every step.
# From 32 rows XLA gives each sum a warp, which is slower than adding the rows one by one and
# stalls its autotuner on a long tree. Beyond these sizes, spelling the rows out costs too much.
_ROW_BY_ROW = range(32, 129)

type Rows = list[Array]
type Step = Callable[[Chain, Carry], tuple[Carry, Rows]]


class Parallel(Schedule):
    """What the parallel schedules share: the way into JAX, the walk back and the sums."""

    def scan(self, semiring: Semiring, advance: Step, chain: Chain) -> tuple[Carry, Rows]:
        """Return the last carry, and the rows of every step."""
        raise NotImplementedError

    def sweep(
        self,
        semiring: Semiring,
        chains: Sequence[Chain],
        keep: Sequence[str | None],
        floors: Sequence[float],
    ) -> list[Sweep]:
        return [self._sweep(semiring, *own) for own in zip(chains, keep, floors, strict=True)]

    def _sweep(self, semiring: Semiring, chain: Chain, keep: str | None, floor: float) -> Sweep:
        k = chain.emission.type.shape[-1]

        def scan(*operands: Array) -> tuple[Array, ...]:
            last, rows = self.scan(semiring, _step(semiring, k, keep, floor), Chain(*operands))
            return *last, *rows

        shapes = [*(x.shape for x in first_carry(semiring, k)), (None,), (None, k)]
        types = [pt.TensorType("float64", shape) for shape in shapes[: 6 if keep else 5]]
        results = JAXOp([x.type for x in chain], types, scan)(*chain)
        return Sweep(Carry(*results[:4]), results[4], results[5] if keep else None)

    def walk(self, chain: Chain) -> TensorVariable:
        """Pick for every state that might come later, then compose those maps."""
        k = chain.emission.type.shape[-1]
        one_step, later = _chain_variables(k), pt.lscalar()
        picked = _to_jax([*one_step, later], [pick(one_step, later)])

        def choices(chain: Chain) -> Array:
            return jax.vmap(lambda later: picked(*chain, later)[0])(jnp.arange(k))

        def walk(*operands: Array) -> tuple[Array]:
            chain = Chain(*operands)
            maps = jax.vmap(choices, [_time_axes(chain)])(chain).astype("int32")
            return (_prefixes(lambda first, second: second[first], maps)[:, 0].astype("int64"),)

        return JAXOp([x.type for x in chain], [pt.lvector], walk)(*chain)

    def total(self, term: Callable[..., TensorVariable], *rows: TensorVariable) -> TensorVariable:
        return term(*rows).sum(0)  # XLA fuses the terms into the sum.


class Tree(Parallel):
    """Reduce blocks of steps to matrices, combine those in pairs, then run all blocks at once.

    The rows of a block's matrix can be any distance apart, so the semiring must be one of logs.
    """

    def scan(self, semiring: Semiring, advance: Step, chain: Chain) -> tuple[Carry, Rows]:
        n_steps, k = chain.emission.shape
        start = Carry(*first_carry(semiring, k))
        # Padding goes in front, where the restart at the first real step erases it.
        padding = -n_steps % _BLOCK

        def in_blocks(x: Array) -> Array:
            x = jnp.concatenate([jnp.ones((padding, *x.shape[1:]), x.dtype), x])
            return x.reshape(-1, _BLOCK, *x.shape[1:])

        def extend(matrix: Array, link: Chain) -> Array:
            """Take one step from each row of a matrix."""
            top = matrix.max()
            rows = jax.vmap(lambda row: advance(link, start._replace(joint=row, scale=top))[0])
            return rows(matrix).joint

        def as_link(matrix: Array, restart: Array) -> Chain:
            """A stretch of steps as one. After a restart all rows of its matrix are equal."""
            return Chain(matrix[0], matrix, start.joint, restart)

        def as_matrix(block: Chain) -> tuple[Array, Array]:
            identity = jnp.where(jnp.eye(k, dtype=bool), semiring.one, semiring.zero)
            matrix, _ = _scan(lambda link, matrix: (extend(matrix, link), []), block, identity)
            return matrix, block.restart.any()

        def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
            return extend(first[0], as_link(*second)), first[1] | second[1]

        def resume(block: Chain, earlier: Array) -> tuple[Carry, Rows]:
            return _scan(advance, block, advance(as_link(earlier, jnp.bool_(True)), start)[0])

        blocks, axes = _over_time(in_blocks, chain), _time_axes(chain)
        matrices, _ = _prefixes(combine, jax.vmap(as_matrix, [axes])(blocks))
        carries, rows = jax.vmap(resume, [axes, 0])(blocks, jnp.roll(matrices, 1, axis=0))
        return _last(carries), [x.reshape(-1, *x.shape[2:])[padding:] for x in rows]


class SideBySide(Parallel):
    """Step all sequences together, lined up at their ends."""

    def __init__(self, n_sequences: int) -> None:
        self.n_sequences = n_sequences

    def scan(self, semiring: Semiring, advance: Step, chain: Chain) -> tuple[Carry, Rows]:
        n_steps, k = chain.emission.shape
        (starts,) = jnp.nonzero(chain.restart, size=self.n_sequences)
        ends = jnp.append(starts[1:], n_steps)
        # A loop of unknown length waits for the host in each round, so a round is a whole block.
        n_blocks = ((ends - starts).max() + _BLOCK - 1) // _BLOCK

        def run_block(left: Array, carries: Carry) -> tuple[Array, Carry, Rows]:
            steps = ends[:, None] - left * _BLOCK + jnp.arange(_BLOCK)
            # A sequence that has not begun repeats its first step, a restart, and stores nothing.
            blocks = _over_time(lambda x: x[jnp.maximum(steps, starts[:, None])], chain)
            results = jax.vmap(partial(_scan, advance), [_time_axes(chain), 0])(blocks, carries)
            nowhere = n_steps + jnp.arange(steps.size).reshape(steps.shape)
            return jnp.where(steps < starts[:, None], nowhere, steps), *results

        def body(i: Array, state: tuple[Carry, Rows]) -> tuple[Carry, Rows]:
            steps, carries, new = run_block(n_blocks - i, state[0])
            pairs = zip(state[1], new, strict=True)
            return carries, [x.at[steps].set(y, mode="drop", unique_indices=True) for x, y in pairs]

        start = Carry(*(jnp.repeat(x[None], len(starts), 0) for x in first_carry(semiring, k)))
        _, _, shapes = jax.eval_shape(run_block, n_blocks, start)
        rows = [jnp.zeros((n_steps, *x.shape[2:])) for x in shapes]
        carries, rows = lax.fori_loop(0, n_blocks, body, (start, rows))
        return _last(carries), rows


def _chain_variables(k: int) -> Chain:
    weights = [pt.tensor(dtype="float64", shape=(k,) * rank) for rank in RANKS[:3]]
    return Chain(*weights, pt.scalar(dtype="bool"))  # type: ignore[call-arg]


def _to_jax(inputs: list[TensorVariable], outputs: list[TensorVariable]) -> Callable:
    graph = FunctionGraph(inputs, outputs, clone=True)
    return fgraph_to_python(graph, _op_to_jax, type_conversion_fn=jax_typify)


def _op_to_jax(op: Op, node: Apply, **kwargs: Any) -> Callable:
    shape: tuple[int, ...] = getattr(node.inputs[0].type, "shape", ())
    if isinstance(op, CAReduce) and op.axis == (0,) and len(shape) == 2 and shape[0] in _ROW_BY_ROW:
        combine = getattr(jnp, op.scalar_op.nfunc_spec[0])
        return lambda matrix: reduce(combine, list(matrix))
    return jax_funcify(op, node=node, **kwargs)


@cache
def _step(semiring: Semiring, k: int, keep: str | None, floor: float) -> Step:
    """`scan.step`, on JAX arrays."""
    chain = _chain_variables(k)
    previous = Carry(*(pt.tensor(dtype="float64", shape=x.shape) for x in first_carry(semiring, k)))
    new = step(semiring, chain, previous, floor)
    function = _to_jax([*chain, *previous], [*new, *stored(semiring, new, keep)])

    def advance(chain: Chain, previous: Carry) -> tuple[Carry, Rows]:
        results = function(*chain, *previous)
        return Carry(*results[:4]), list(results[4:])

    return advance


def _time_axes(chain: Chain) -> Chain:
    """0 for the fields that change from step to step, and None for the others."""
    return Chain(*(0 if x.ndim > rank else None for x, rank in zip(chain, RANKS, strict=True)))


def _over_time(function: Callable[[Array], Any], chain: Chain) -> Chain:
    pairs = zip(chain, _time_axes(chain), strict=True)
    return Chain(*(x if axis is None else function(x) for x, axis in pairs))


def _scan(advance: Callable[[Chain, Any], tuple[Any, Rows]], chain: Chain, start: Any) -> Any:
    def body(carry: Any, t: Array) -> tuple[Any, Rows]:
        return advance(_over_time(lambda x: x[t], chain), carry)

    return lax.scan(body, start, jnp.arange(len(chain.restart)), unroll=_UNROLL)


def _prefixes(combine: Callable[[Any, Any], Any], items: Any) -> Any:
    """Combine each item with all before it, doubling the stretch that it covers in each round.

    The first item is a restart, so what wraps around from the end is ignored.
    """

    def double(level: Array, items: Any) -> Any:
        earlier = jax.tree.map(partial(jnp.roll, shift=1 << level, axis=0), items)
        return jax.vmap(combine)(earlier, items)

    return lax.fori_loop(0, (len(jax.tree.leaves(items)[0]) - 1).bit_length(), double, items)


def _last(carries: Carry) -> Carry:
    return Carry(*(x[-1] for x in carries))._replace(least=carries.least.min(0))

"""Keys for programs that are built from a user's code, which may read anything."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler.kernel import graphs_in_float64


class GraphKey:
    """Equal to another if their `trace` functions built the same graph."""

    def __init__(self, trace: Callable[[], Variable]) -> None:
        with graphs_in_float64():
            self._trace, self._parts = trace, _parts(trace())
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphKey) and self._parts == other._parts

    def __reduce__(self) -> tuple:
        return GraphKey, (self._trace,)  # Ops and hashes belong to one process.

    def outdated(self) -> bool:
        """Some graphs hold a new op each time, which is no change."""
        now = GraphKey(self._trace)
        return now != self and now == GraphKey(self._trace)


def refuse_outdated(key: Any) -> None:
    """A program that is built now must not be stored under the key of an earlier graph."""
    if any(x.outdated() for x in _graph_keys(key)):
        raise ValueError(
            "The distribution of your family has changed since this model was made, through an "
            "attribute or a variable that it reads. Make the model again"
        )


def _graph_keys(key: Any) -> Iterator[GraphKey]:
    if isinstance(key, GraphKey):
        yield key
    for part in key if isinstance(key, tuple) else ():
        yield from _graph_keys(part)


def _parts(output: Variable) -> tuple[Hashable, ...]:
    """Each op, which PyTensor can compare, and where its inputs come from."""
    places: dict[Variable, Hashable] = {}
    parts: list[Hashable] = []
    for node in toposort([output]):
        parts.append((node.op, *[places.get(x) or _root(x) for x in node.inputs]))
        places |= {x: (len(parts), i) for i, x in enumerate(node.outputs)}
    return *parts, places.get(output) or _root(output)


def _root(x: Variable) -> Hashable:
    if isinstance(x, TensorVariable) and isinstance(x, Constant):
        return x.type, x.data.tobytes()
    if isinstance(x, TensorVariable) and isinstance(x, SharedVariable):
        return x  # Its value is read in every call.
    return x.signature() if isinstance(x, Constant) else (x.type, x.name)

"""The scan as PyTensor ops: scaled first, then in logs and in split logs if it must be."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import ifelse
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import KernelOp
from bayes_hmm.core.compiler.ops import Layout
from bayes_hmm.core.messages import Messages
from bayes_hmm.core.semirings import SEMIRINGS
from bayes_hmm.core.split import SplitMessages

GRADIENT = ("log_likelihood", "grad_initial", "grad_transition", "grad_emission")


class Form(NamedTuple):
    """The axes of the three parameters: k states, t steps, n sequences, a and m table rows."""

    initial: str = "k"
    transition: str = "kk"
    emission: str = "tk"

    def inputs(self) -> Layout:
        layout = {
            "initial": ("float64", self.initial),
            "transition": ("float64", self.transition),
            "log_emission": ("float64", self.emission),
            "starts": ("int64", "n"),
            "before": ("float64", "k"),
            "after": ("float64", "k"),
        }
        if self.transition == "akk":
            layout["transition_rows"] = ("uint32", "t")
        if self.emission == "mk":
            layout["emission_rows"] = ("uint32", "t")
        return layout


class Forward(KernelOp):
    """Compute the `Messages` properties named in `wanted`, exactly.

    With `exact_ends`, states too improbable to matter within these steps are still tracked,
    because the caller will continue from the messages at the ends. With `sparse`, the upper bound
    is expected to be needed, so it is run beside the first pass instead of after it.
    `split` asks for `SplitMessages`, which a semiring of logs otherwise turns to when it must.
    """

    __props__ = ("wanted", "form", "semiring", "exact_ends", "sparse", "split")

    def __init__(
        self,
        wanted: tuple[str, ...],
        form: Form,
        semiring: str = "scaled",
        exact_ends: bool = False,
        sparse: bool = False,
        split: bool = False,
    ) -> None:
        self.wanted, self.form, self.semiring = wanted, form, semiring
        self.exact_ends = exact_ends and semiring == "scaled"
        self.sparse = sparse and self._can_be_bounded
        self.split, self.unchecked = split, not split  # Any NaN ends up in the split pass.

    @property
    def _can_be_bounded(self) -> bool:
        return self.semiring == "scaled" and not self.exact_ends and "held_out" not in self.wanted

    def layouts(self) -> tuple[Layout, Layout]:
        axes = {
            "log_likelihood": "",
            "possibility": "",
            "depth": "",
            "increments": "t",
            "path": "t",
            "forward_message": "k",
            "backward_message": "k",
            "last_coarse": "k",
            "last_fine": "k",
            "grad_initial": self.form.initial,
            "grad_transition": self.form.transition,
            "grad_emission": self.form.emission,
        }
        outputs = {
            x: ("int64" if x == "path" else "float64", axes.get(x, "tk")) for x in self.wanted
        }
        return self.form.inputs(), outputs

    def define(self, **inputs: Any) -> dict[str, TensorVariable]:
        semiring = SEMIRINGS[self.semiring]
        if self.split:
            split = SplitMessages(semiring, self.wanted, **inputs)
            return {name: getattr(split, name) for name in self.wanted}
        messages = Messages(semiring, (*self.wanted, *["bounded"] * self.sparse), **inputs)
        if self.semiring == "scaled":
            exact = messages.dense
            if self.sparse:
                exact |= messages.bounded
            elif self._can_be_bounded:
                known = {"scale": messages.scale, "densities": messages.densities}
                bounded = UpperBound(self.form).named(**inputs, **known)["agrees"]
                exact = ifelse(exact | ~messages.in_range, exact, bounded)
            exact, otherwise = exact & messages.in_range, Forward(self.wanted, self.form, "log")
        else:
            exact = messages.precise
            otherwise = Forward(self.wanted, self.form, self.semiring, split=True)
        safer = otherwise.named(**inputs)
        results = [pt.specify_shape(getattr(messages, x), y.type.shape) for x, y in safer.items()]
        results = ifelse(exact, results, list(safer.values()))
        results = results if isinstance(results, list | tuple) else [results]
        return dict(zip(self.wanted, results, strict=True))

    def with_gradient(self) -> "Forward":
        if self.wanted != GRADIENT[:1] or self.semiring == "max":
            raise NotImplementedError("only the log-likelihood can be differentiated")
        return Forward(GRADIENT, self.form, self.semiring, self.exact_ends, self.sparse, self.split)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position < 3] * len(node.outputs) for position in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Sequence[Any]) -> list[Any]:
        _, *gradients = self.with_gradient()(*inputs)
        others = [DisconnectedType()() for _ in inputs[3:]]
        return [*(cotangents[0] * gradient for gradient in gradients), *others]


class UpperBound(KernelOp):
    """Check a scaled pass against one that adds back everything underflow could have lost."""

    __props__ = ("form",)
    unchecked = True

    def __init__(self, form: Form) -> None:
        self.form = form

    def layouts(self) -> tuple[Layout, Layout]:
        known = {"scale": ("float64", "t"), "densities": ("float64", self.form.emission)}
        return self.form.inputs() | known, {"agrees": ("bool", "")}

    def define(self, **inputs: Any) -> dict[str, TensorVariable]:
        scale = inputs.pop("scale")
        return {"agrees": Messages(SEMIRINGS["scaled"], (), **inputs).bounds(scale)}


class WalkBack(KernelOp):
    """Walk back along scores that are given in the place of the log emissions."""

    __props__ = ("form",)
    unchecked = True

    def __init__(self, form: Form) -> None:
        self.form = form

    def layouts(self) -> tuple[Layout, Layout]:
        return self.form.inputs(), {"path": ("int64", "t")}

    def define(self, **inputs: Any) -> dict[str, TensorVariable]:
        return {"path": Messages(SEMIRINGS["max"], (), **inputs).walk_back(inputs["log_emission"])}


def whole_sequences(k: Any) -> dict[str, TensorVariable]:
    """The inputs that say no other piece of a sequence comes before or after."""
    zeros = pt.constant(np.zeros(k)) if isinstance(k, int) else pt.alloc(np.float64(0), k)
    return {"before": zeros, "after": zeros}


@node_rewriter([Forward])
def reuse_gradient_pass(fgraph: Any, node: Apply) -> list[TensorVariable] | None:
    """Take the log-likelihood from the pass that computes its gradient, if there is one."""
    if node.op.wanted != GRADIENT[:1] or node.op.semiring == "max":
        return None
    for other, _ in fgraph.clients[node.inputs[2]]:
        if other.op == node.op.with_gradient() and other.inputs == node.inputs:
            return other.outputs[:1]
    return None


@node_rewriter([KernelOp])
def load_jax_rules(fgraph: Any, node: Apply) -> None:
    """JAX is optional and slow to import, so wait until it compiles one of these ops."""
    import_module("bayes_hmm.core.jax")


optdb.register("bayes_hmm_jax_rules", dfs_rewriter(load_jax_rules), "jax", position=100)
optdb.register(
    "bayes_hmm_reuse_gradient_pass", dfs_rewriter(reuse_gradient_pass), "fast_run", position=49.05
)

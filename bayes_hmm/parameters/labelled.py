"""Parameters given as pandas objects are matched by their labels, not by position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.parameters.domains import Axis


class Labelled(np.ndarray):
    """Numbers that remember the labels of each axis, until the model's own order is known."""

    labels: tuple[tuple | None, ...] = ()

    def __reduce__(self) -> tuple:
        return _labelled, (np.asarray(self), self.labels)


def _labelled(array: np.ndarray, labels: tuple) -> Labelled:
    result = array.view(Labelled)
    result.labels = labels
    return result


def with_labels(array: np.ndarray, given: Any) -> np.ndarray:
    if isinstance(given, Labelled):
        return _labelled(array, given.labels)
    if not isinstance(given, pd.Series | pd.DataFrame):
        return array
    counted = [axis.tolist() == list(range(len(axis))) for axis in given.axes]
    return _labelled(
        array, tuple(None if c else tuple(x) for c, x in zip(counted, given.axes, strict=True))
    )


def names_along(spec: Any, axis: int) -> tuple | None:
    """The labels of an axis, if they are text and so can only be names."""
    labels = spec.labels[axis] if isinstance(spec, Labelled) and spec.labels else None
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def in_order(spec: Any, axes: Sequence[Axis], name: str) -> Any:
    """Put labelled numbers in the order of the parameter's axes, of which they may be the last."""
    if not isinstance(spec, Labelled):
        return spec
    array = np.asarray(spec)
    for position, (labels, axis) in enumerate(zip(spec.labels[::-1], axes[::-1], strict=False), 1):
        wanted = axis.labels or tuple(range(axis.size))
        if labels is not None and set(labels) == set(wanted) and len(labels) == len(wanted):
            array = array.take([labels.index(label) for label in wanted], -position)
        elif labels is not None and axis.labels:
            raise ValueError(
                f"{name} is labelled {list(labels)}, but the model's {axis.name} labels are "
                f"{list(wanted)}. To match by position, pass {name}.to_numpy()"
            )
    return array

"""Files of format version 1, whose formulas meant what formulae's own parser made of them.

That parser stops at a stray token, binds a sign tighter than a power, groups powers and
comparisons from the left, and merges terms whose names differ only in parentheses. Such a formula
is respelled so that it gives the same columns.
"""

import itertools
import math
import operator
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm import encoding
from bayes_hmm.parameters.design import INTERCEPT, Design, bare
from bayes_hmm.parameters.expressions import COMPARISONS, MAX_COLUMNS, Expression
from bayes_hmm.parameters.formulas import Formula
from bayes_hmm.parameters.specs import Regression
from bayes_hmm.parameters.syntax import MAX_LENGTH, Term, read_terms, spelled

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    ":": operator.matmul,
    "|": operator.or_,
    "**": operator.pow,
}


def _regression(given: dict[str, Any]) -> Regression:
    formula, renamed = _respelled(given["formula"])
    terms, shared, allowed = given["terms"], given["shared"], given["allowed"]
    if not isinstance(shared, bool):
        shared = [_replaced(x, renamed) for x in ([shared] if isinstance(shared, str) else shared)]
    # A name is kept unless more than its parentheses changed, since a posterior's draws bear it.
    changed = {old: new for old, new in renamed.items() if bare([old]) != bare([new])}
    terms = terms and tuple(_replaced(x, changed) for x in terms)
    table = given["covariates"]
    covariates = None if table is None or table.empty else table
    labels = [_replaced(x, renamed) for x in given["terms"] or ()]
    if labels and (recoded := _recoded(formula, covariates, labels)):
        formula, terms, shared = recoded, None, False
    return Regression(
        formula,
        given["coefficients"],
        lags=int(given["lags"]),
        shared=False if terms == (INTERCEPT,) and shared is True else shared,
        allowed=None if allowed is None else np.asarray(allowed, bool),
        covariates=covariates,
        effects=given["effects"],
        terms=terms,
    )


def _recoded(text: str, frame: pd.DataFrame | None, labels: list[str]) -> str | None:
    """The formula column by column, if its factors were coded otherwise than they are now.

    In ``a / b`` or ``0 + (a + b) ** 2``, one term's coding of a factor overwrote the others'.
    """
    design = Formula(text, frame).design
    if not design.levels or bare(design.labels) == bare(labels[: len(design.labels)]):
        return None
    labels = bare(labels)
    wanted, sources = set(labels), {}
    for block in design.blocks:
        for column in itertools.product(*(_columns(design, part) for part, _ in block)):
            (label,) = bare([":".join(x for x, _ in column) or INTERCEPT])
            if label in wanted:
                sources[label] = ":".join(x for _, x in column) or "1"
    terms = [x for x, _ in itertools.groupby(sources[x] for x in labels if x in sources)]
    if len(terms) > len(set(terms)):  # The columns of a poly() cannot be spelled apart.
        return None
    groups = [_tidy(term) for term in read_terms(text) if term.group]
    return " + ".join(["0", *terms, *groups])


def _columns(design: Design, part: Expression) -> list[tuple[str, str]]:
    """The label and the spelling of each column that a part could make."""
    labels = design.named((part, True))
    if part not in design.levels:
        return [(label, part.source) for label in labels]
    base = part.operands[0] if part.kind == "call" else part
    tests = [f"(({base.source}) == {level!r})" for level in design.levels[part].tolist()]
    sums = (
        " + ".join(f"{column[i]} * {tests[i]}" for i in np.flatnonzero(column))
        for column in design.contrasts[part, True].matrix.T
    )
    return [(label, f"I({x})") for label, x in zip(labels, sums, strict=True)]


def _replaced(label: str, names: dict[str, str]) -> str:
    calls = "|".join(map(re.escape, names))
    return re.sub(rf"(?<![^:])(?:{calls})", lambda x: names[x[0]], label) if names else label


def _respelled(text: str) -> tuple[str, dict[str, str]]:
    """The formula in today's spelling, and today's name for each call whose name has changed."""
    model = _description(text)
    common = {term.name: term for term in model.common_terms}.values()
    calls = [x for term in common for x in getattr(term, "components", ()) if hasattr(x, "call")]
    names = {x.name: read_terms(f"0 + {_source(x.call)[0]}")[0].parts[0].name for x in calls}
    groups = (f"(0 + {_term(x.expr)} | {_term(x.factor)})" for x in model.group_terms)
    respelled = " + ".join(["0", *map(_term, common), *groups])
    if len(respelled) > MAX_LENGTH:  # Only sums of interactions grow so, and they read as before.
        return text, {}
    terms = read_terms(respelled)
    with suppress(ValueError):
        if sorted(read_terms(text), key=lambda term: bool(term.group)) == terms:
            return text, {old: new for old, new in names.items() if old != new}
    tidy = " + ".join(["0", *map(_tidy, terms)]).removeprefix("0 + 1 + ")
    return tidy, {old: new for old, new in names.items() if old != new}


def _tidy(term: Term) -> str:
    parts, group = (":".join(part.source for part in x) for x in term)
    if not group:
        return parts or "1"
    return f"(0 + {parts} | {group})" if parts else f"(1 | {group})"


def _description(text: str) -> Any:
    """What formulae makes of the text, within a limit on its work. Nothing is evaluated."""
    from formulae.parser import Parser
    from formulae.resolver import Resolver
    from formulae.scanner import Scanner
    from formulae.terms import Model

    class Bounded(Resolver):
        work = 0

        def visitBinaryExpr(self, expr: Any) -> Any:
            sign, left, right = (
                expr.operator.lexeme,
                expr.left.accept(self),
                expr.right.accept(self),
            )
            m, n = (len(x.terms) if isinstance(x, Model) else 1 for x in (left, right))
            if sign == "**" and not isinstance(left, Model):
                return left
            if sign == "**":
                power = right.components[0].name
                orders = range(2, min(power, m, 12) + 1)
                n = power if power > MAX_COLUMNS else sum(math.comb(m, k) for k in orders)
            elif sign not in "+-":
                n *= m
            self.work += (m + n) * n
            if self.work > 3 * MAX_COLUMNS**2 or n > MAX_COLUMNS:
                raise ValueError(f"{text!r} has too many terms; the limit is {MAX_COLUMNS} columns")
            return _OPERATORS[sign](left, right)

    if len(text) > MAX_LENGTH:
        raise ValueError(f"its formula has more than {MAX_LENGTH:,} characters, the limit")
    try:
        found = Bounded(Parser(Scanner(text).scan()).parse()).resolve()
    except Exception as error:
        read_terms(text)  # It says better what is wrong.
        raise ValueError(f"Cannot read the formula {text!r}: {error}") from None
    return found if isinstance(found, Model) else Model(found)


def _term(term: Any) -> str:
    parts = getattr(term, "components", ())
    return (
        ":".join(_source(x.call)[0] if hasattr(x, "call") else spelled(x.name) for x in parts)
        or "1"
    )


def _source(node: Any) -> tuple[str, bool]:
    """With every operation in parentheses; and whether its values were booleans."""
    from formulae.terms.call_resolver import LazyCall, LazyOperator, LazyVariable

    if isinstance(node, LazyVariable):
        return spelled(node.name), False
    if isinstance(node, LazyCall):
        given = [_source(x) for x in node.args]
        named = [f"{key}={_source(x)[0]}" for key, x in node.kwargs.items()]
        logical = node.callee in ("I", "abs", "np.abs") and all(x for _, x in given)
        return f"{node.callee}({', '.join([*(x for x, _ in given), *named])})", logical
    if not isinstance(node, LazyOperator):
        if isinstance(node.value, str):
            return f"{node.lexeme[0]}{node.value}{node.lexeme[0]}", False
        return str(node), isinstance(node.value, bool)
    sources, kinds = zip(*map(_source, node.args), strict=True)
    sign, logical = node.symbol, all(kinds)
    if len(sources) == 1:  # pandas negates a boolean logically.
        return (
            f"({sources[0]} == 0)" if logical and sign == "-" else f"({sign}{sources[0]})",
            logical,
        )
    source = f"({sources[0]} {sign} {sources[1]})"
    if logical and sign == "+":  # And it adds booleans as "or".
        return f"({source} > 0)", True
    return source, sign in COMPARISONS or (logical and sign == "*")


def _timestamp(text: str) -> pd.Timestamp:
    """pandas cannot read the offsets of early dates, which have seconds."""
    has_seconds = re.search(r"[-+]\d\d:\d\d:\d\d$", text)
    return pd.Timestamp(datetime.fromisoformat(text) if has_seconds else text)


def _index(labels: list, names: list, zone: str | None) -> pd.Index:
    if not zone:
        return pd.Index(labels, tupleize_cols=len(names) > 1).set_names(names)
    index = pd.DatetimeIndex([x and x.tz_convert("UTC") for x in labels], name=names[0])
    try:
        return index.tz_convert(encoding.time_zone(*encoding.named_zone(zone)))
    except (ValueError, KeyError):  # A fixed offset, which each label also holds.
        return index.tz_convert(next(filter(None, labels)).tz)


MAKERS: encoding.Makers = {
    **encoding.MAKERS,
    "Regression": _regression,
    "timestamp": _timestamp,
    "duration": pd.Timedelta,
    "index": lambda parts: _index(*parts),
}

"""From what users pass to plain arrays and sequence starts, and back."""

from bayes_hmm.data.reading import read
from bayes_hmm.data.sequences import Sequences
from bayes_hmm.data.values import BadValue, Raw

__all__ = ["BadValue", "Raw", "Sequences", "read"]

"""Turn PyTensor graphs into fused, vectorised Numba kernels. Knows nothing about HMMs.

PyTensor's own Numba backend allocates arrays in every step of a scan and compiles each op
separately. This one walks a graph and emits one function of plain loops, from the bottom up:

``ir``        LLVM instructions and loops, as text
``scalar``    PyTensor's scalar ops, with a vectorised ``exp`` and ``log``
``tensor``    lazy tensors, and the loops that fill and reduce them
``checks``    the tests of shapes and indices that keep a kernel inside its arrays
``graph``     the walk over a graph, which decides what is kept in memory
``lowering``  one rule for each tensor op, with ``indexing`` and ``linalg``
``native``    how kernels call each other and Python
``caching``   the keys and the files of Numba's cache
``kernel``    compiling with Numba, and calling the result
``ops``       the PyTensor ops that wrap a scan, and a graph that runs as one kernel
``backends``  that op inside PyTensor's Numba and JAX backends
"""

from bayes_hmm.core.compiler import backends, indexing, lowering  # noqa: F401  (they register rules)
from bayes_hmm.core.compiler.ir import UnsupportedGraph
from bayes_hmm.core.compiler.kernel import Kernel
from bayes_hmm.core.compiler.ops import MAX_WIDTH, KernelOp, recur

__all__ = ["MAX_WIDTH", "Kernel", "KernelOp", "UnsupportedGraph", "recur"]

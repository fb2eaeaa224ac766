"""The built-in cells, and everything needed to define a custom cell."""

from seqmnist.cells.base import Cell as Cell
from seqmnist.cells.base import Weights as Weights
from seqmnist.cells.initializers import *  # noqa: F403
from seqmnist.cells.initializers import Initializer as Initializer
from seqmnist.cells.registry import BUILTIN_CELLS as BUILTIN_CELLS
from seqmnist.cells.registry import get_builtin_cell as get_builtin_cell
from seqmnist.compiler.ir import Value as Value
from seqmnist.compiler.ops import *  # noqa: F403
from seqmnist.compiler.tensor import Tensor as Tensor
from seqmnist.compiler.tensor import outer as outer

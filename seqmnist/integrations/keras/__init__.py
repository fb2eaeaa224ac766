"""Converts an existing Keras cell to a Cell, with no change to its code.

cell.py           the Cell interface, and seeded construction
built_cell.py     calls the Keras cell as keras.layers.RNN does
graph_capture.py  captures that call as a TensorFlow graph
graph_import.py   converts the graph's tensors to IR, with operations.py and index_tensors.py
step_import.py    assembles the IR into a Step
verification.py   runs those stages, and compares the result with the Keras cell
fallback.py       the placeholder Step for a cell that cannot be converted
"""

from seqmnist.integrations.keras.cell import KerasCell

__all__ = ["KerasCell"]

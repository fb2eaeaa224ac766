import nbclient
import nbformat

from tests.helpers import REPOSITORY_ROOT

# Replaces the notebook's first code cell, so that its runs are small.
SETUP_CELL_TEMPLATE = """
import functools
import seqmnist

STEPS, FEW, SEEDS = 10, 100, 2
seqmnist.train = functools.partial(seqmnist.train, data={data_path!r}, threads=1)
seqmnist.sweep = functools.partial(seqmnist.sweep, data={data_path!r}, threads=1, jobs=1)
"""


def test_lab_notebook_executes_and_displays_figures(data_directory):
    notebook = nbformat.read(REPOSITORY_ROOT / "examples/lab.ipynb", as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code_cells[0].source = SETUP_CELL_TEMPLATE.format(data_path=str(data_directory / "digits.csv"))
    nbclient.execute(notebook, timeout=600)
    outputs = [output["data"] for cell in code_cells for output in cell.outputs if "data" in output]
    assert sum("image/png" in output for output in outputs) >= 3
    assert "OneGate" in outputs[-1]["text/html"]

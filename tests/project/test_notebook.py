"""The notebook runs in a real kernel, on the real models, and what it trains learns."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

AFTERWARDS = """
assert run.after["accuracy"] > 0.9
warm, cold, repeated = reward(["The film was"] * 3, [" a delight.", " a waste of time.", " great great great."])
assert warm > cold > repeated == -10
assert policy.after["reward"] > policy.before["reward"]
"""


def test_the_tour(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "docs/tour.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(AFTERWARDS))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "tour.ipynb")
    results = [it for cell in notebook.cells for it in cell.get("outputs", ()) if it.output_type == "execute_result"]
    assert sum("<table" in it.data.get("text/html", "") for it in results) == 4

"""Run notebooks and store them with their outputs: python scripts/notebooks.py notebooks/*.ipynb

Set VLLM_URL for the replay notebook, or its stored runs are simulated ones.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def is_kept(output: nbformat.NotebookNode) -> bool:
    """Progress and notes name local paths, and a whole page is too large to store."""
    return output.get("name") != "stderr" and "<iframe" not in output.get("data", {}).get("text/html", "")


for path in map(Path, sys.argv[1:]):
    book = nbformat.read(path, as_version=4)
    place = {"metadata": {"path": str(path.parent)}}
    NotebookClient(book, kernel_name="python3", record_timing=False, resources=place).execute()
    for cell in book.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_kept, cell.outputs))
    book.metadata.pop("widgets", None)
    nbformat.write(book, path)

"""Run every notebook from top to bottom on the samples."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"


def notebook(number):
    (path,) = NOTEBOOKS.glob(f"{number}-*.ipynb")
    return nbformat.read(path, as_version=4)


@pytest.fixture
def execute(samples, tmp_path, monkeypatch):
    """Run a notebook in a copy of the layout that it expects, so that it writes nothing into the project."""
    shutil.copytree(samples, tmp_path / "data")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.delenv("VLLM_URL", raising=False)

    def execute(book):
        place = {"metadata": {"path": str(tmp_path / "notebooks")}}
        NotebookClient(book, timeout=300, kernel_name="python3", resources=place).execute()
        return [output for cell in book.cells for output in cell.get("outputs", [])]

    return execute


def figures(outputs):
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_stored_with_outputs_and_no_local_path(path):
    cells = nbformat.read(path, as_version=4).cells
    assert "jupyterlab" in cells[0].source
    assert all(cell.execution_count for cell in cells if cell.cell_type == "code")
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    texts = "".join(one.get("text", "") + one.get("data", {}).get("text/plain", "") for one in outputs)
    assert texts and not re.search(r"(?<![\w.])/\w+/", texts)


@pytest.mark.parametrize("number", [1, 2, 5])
def test_runs_on_the_samples(execute, number):
    assert figures(execute(notebook(number)))


def test_paper_figures_and_their_checks(execute):
    book = notebook(3)
    # The last cell is run once more as if the samples were the real files, which they must fail to match.
    rerun = book.cells[-1].source.replace("trace.synthetic or buckets.synthetic", "False")
    assert rerun != book.cells[-1].source
    book.cells.append(nbformat.v4.new_code_cell(rerun, metadata={"tags": ["raises-exception"]}))
    outputs = execute(book)
    assert figures(outputs) == 7
    assert "Not checked" in book.cells[-2].outputs[-1].text
    assert outputs[-1].ename == "AssertionError"


def test_the_replay_notebook_simulates_without_a_server_and_says_so(execute):
    assert any("are simulated" in output.get("text", "") for output in execute(notebook(4)))


@pytest.mark.vllm
def test_replay_notebook(execute, vllm_url, monkeypatch):
    monkeypatch.setenv("VLLM_URL", vllm_url)
    assert execute(notebook(4))

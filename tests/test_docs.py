"""The manual's links lead somewhere, and its `python` and `sh` blocks run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Links within the project, as (file, anchor)."""
    targets = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def examples(page):
    return [block for block in FENCE.findall(page.read_text()) if block[0] in ("python", "sh")]


def needs_vllm(page):
    return any("VLLM_URL" in code for _, code in examples(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = [
        link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.vllm] * needs_vllm(page))
        for page in PAGES
        if examples(page)
    ],
)
def test_examples(page, tmp_path, request):
    """A page's blocks run in order in one empty folder, and its Python blocks share their names."""
    program = "import subprocess\n" + "".join(
        code
        if language == "python"
        else f"subprocess.run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)\n"
        for language, code in examples(page)
    )
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        "MPLBACKEND": "agg",
        "VLLM_URL": request.getfixturevalue("vllm_url") if needs_vllm(page) else "",
    }
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]

"""The manual's examples and the notebooks run, each page as one program in an empty folder."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_sciload as sl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    environment = {**os.environ, "MPLBACKEND": "agg"}
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_every_public_name_has_a_docstring():
    for module in sl, sl.transforms:
        for name in module.__all__:
            value = getattr(module, name)
            assert value.__doc__, name
            for member, method in vars(value).items() if inspect.isclass(value) else []:
                public = inspect.isfunction(method) and not member.startswith("_")
                assert not public or inspect.getdoc(getattr(value, member)), f"{name}.{member}"

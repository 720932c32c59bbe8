import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert {"fit", "idata"} & set(names)


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name
)
def test_examples_print_a_result_and_save_a_figure(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert re.search("Checks|classified", capsys.readouterr().out)
    assert list(tmp_path.glob("*.png"))


def test_ci_runs_the_readmes_commands():
    commands = re.findall(r"```sh\n(.*?) && (.*?) run (.*?)\n```", (ROOT / "README.md").read_text())
    ci = (ROOT / ".ci/run").read_text()
    assert len(commands) == 2
    for install, uv, _ in commands:
        assert "--target" in install  # Without it, Debian's and Ubuntu's pip refuses.
        assert install in ci
        assert f"{uv} run" in ci
    assert commands[1][2] in ci

"""The manual is true: its Python runs, its commands exist, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer.main

import knn_pipeline
from knn_pipeline.cli.app import app
from tests import tutorial_data

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def name(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_examples_run(page, tmp_path, monkeypatch, request):
    text = page.read_text(encoding="utf-8")
    if "CEBaB/CEBaB" in text:
        few_rows = tutorial_data.cebab_loader(request.getfixturevalue("real_data"), most_rows=50)
        monkeypatch.setattr("datasets.load_dataset", few_rows)
    if "banking_data" in text:
        monkeypatch.setattr("pandas.read_csv", tutorial_data.banking_reader(request.getfixturevalue("real_data")))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_use_verbs_and_flags_that_exist(page):
    script = "\n".join(blocks(page, "bash|console|sh")).replace("\\\n", " ")
    for line in re.findall(r"knn-explain (.*)", script):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}, line


@pytest.mark.parametrize("tutorial", ["why", "fixing"])
def test_notebooks_hold_the_tutorials_code(tutorial):
    cells = json.loads((ROOT / "examples" / "notebooks" / f"{tutorial}.ipynb").read_text(encoding="utf-8"))["cells"]
    code = ["".join(cell["source"]).removeprefix("%%bash\n") + "\n" for cell in cells if cell["cell_type"] == "code"]
    assert code == blocks(ROOT / "docs" / f"{tutorial}.md", "python|bash"), "run `make docs`"
    prose = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert links
    assert [link for link in links if not (ROOT / "examples" / "notebooks" / link).is_file()] == []


def test_the_second_tutorial_has_the_commands_of_its_script():
    def commands(script):
        lines = re.findall(r"^ *((?:knn-explain|python -c) .*)", script.replace("\\\n", " "), re.M)
        return [[word for word in shlex.split(line) if word != "--overwrite"] for line in lines]

    script = commands((ROOT / "examples" / "fix_banking77.sh").read_text(encoding="utf-8"))
    assert len(script) == 8
    assert commands("".join(blocks(ROOT / "docs" / "fixing.md", "bash"))) == script


def test_the_reference_lists_every_export():
    listed = re.findall(r"^::: knn_pipeline\.(.*)", (ROOT / "docs" / "reference" / "python.md").read_text(), re.M)
    rationales = [f"rationales.{name}" for name in knn_pipeline.rationales.__all__]
    assert sorted(listed) == sorted([*knn_pipeline.__all__, *rationales])


def test_the_command_page_lists_every_verb():
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    assert [verb for verb in typer.main.get_command(app).commands if f"`{verb}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor

"""The manual is true: its Python runs, its commands exist, and its links lead somewhere."""

import json
import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest

import knn_pipeline
from tests import tutorial_data
from tests.released.interface import program, verbs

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
    if "reasons=" in text:  # Names need the sentence encoder.
        monkeypatch.delenv("KNN_PIPELINE_EMBEDDER")
    if "banking_data" in text:
        monkeypatch.setattr("pandas.read_csv", tutorial_data.banking_reader(request.getfixturevalue("real_data")))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


def commands(text):
    """The words of each command in the code blocks of a page, up to a pipe or a redirection."""
    script = "\n".join(re.findall(r"^ *```.*?\n(.*?)^ *```", text, re.S | re.M)).replace("\\\n", " ")
    for variable, value in re.findall(r'^(\w+)="(.*)"$', script, re.M):
        script = script.replace(f"${variable}", value)
    lines = re.findall(r"(?:knn-explain|-m knn_pipeline) (.*)", script)
    words = (shlex.split(line, comments=True) for line in lines)
    return [list(takewhile(lambda word: word not in ("|", ">", "&&", "||"), line)) for line in words]


def parse(words):
    """Parse a command as the program would, without running it."""
    command = program()
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("knn-explain", words)


def test_the_commands_of_the_docs_parse():
    found = [words for page in PAGES for words in commands(page.read_text(encoding="utf-8"))]
    assert {"discover", "build", "report", "select", "compare", "explain"} <= {words[0] for words in found}
    for words in found:
        parse(words)


@pytest.mark.parametrize(
    ("command", "mistake"),
    [
        ("knn-explain explian good", "explian"),
        ("cat a.txt | knn-explain explain --input - \\\n  --no-such-flag | jq .", "--no-such-flag"),
        ("torchrun -m knn_pipeline report rows.csv", "datastore"),
        ("knn-explain explain good --evidence all", "'all'"),
    ],
)
def test_a_wrong_command_would_be_noticed(command, mistake):
    (words,) = commands(f"```bash\n{command}\n```")
    with pytest.raises(Exception, match=mistake):
        parse(words)


def test_the_flags_that_the_prose_names_exist():
    """Code spans that begin with a flag or a verb, or with the command's name."""
    flags = {flag for flags in verbs().values() for flag in flags} | {"--help"}
    start = "|".join(["--", "knn-explain ", *(f"{verb} " for verb in verbs())])
    named = {
        (page.name, flag)
        for page in PAGES
        if page.name != "results.md"  # It names the flags of the benchmarks' scripts.
        for span in re.findall(r"(?<!`)`([^`\n]+)`(?!`)", page.read_text(encoding="utf-8"))
        if re.match(start, span)
        for flag in re.findall(r"--[a-z][a-z-]*", span)
    }
    assert ("command.md", "--overwrite") in named
    assert {(page, flag) for page, flag in named if flag not in flags} == set()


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
    def steps(script):
        lines = re.findall(r"^ *((?:knn-explain|python -c) .*)", script.replace("\\\n", " "), re.M)
        return [[word for word in shlex.split(line) if word != "--overwrite"] for line in lines]

    script = steps((ROOT / "examples" / "fix_banking77.sh").read_text(encoding="utf-8"))
    assert len(script) == 8
    assert steps("".join(blocks(ROOT / "docs" / "fixing.md", "bash"))) == script


def test_the_reference_lists_every_export():
    listed = re.findall(r"^::: knn_pipeline\.(.*)", (ROOT / "docs" / "reference" / "python.md").read_text(), re.M)
    rationales = [f"rationales.{name}" for name in knn_pipeline.rationales.__all__]
    assert sorted(listed) == sorted([*knn_pipeline.__all__, *rationales])


def test_the_command_page_lists_every_verb():
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    assert [verb for verb in program().commands if f"`{verb}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor

"""Run each page's `sh` and `python` examples on tiny inputs of the names that they use."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir

import h5py
import numpy as np
import pytest

from benchmarks.footage import write_synthetic_video
from reelqa.cli import main, run
from reelqa.workflows.synthetic import write_dataset
from tests.support import INPUTS, ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
FIRST_PAGES = [README, ROOT / "docs/extraction.md"]
"""Their examples make the stores and the run that the other pages use."""


def read_blocks(page, *languages):
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(language, code) for language, code in blocks if language in languages]


def write_inputs(directory):
    write_dataset(directory / "tvqa", {"train": 1, "val": 1, "test": 1})
    shutil.copytree(ROOT / "examples", directory / "examples")
    for name in ("videos", "annotations", "msvd"):
        (directory / name).mkdir()
    for name in ("kitchen", "garden"):
        shutil.copy(INPUTS / "good/whole_seconds.mp4", directory / f"videos/{name}.mp4")
    table = read_blocks(ROOT / "docs/datasets.md", "csv")[0][1]
    second_row = table.split("\n")[1].replace("kitchen", "garden")
    (directory / "annotations/questions.csv").write_text(table + second_row)
    with h5py.File(directory / "msvd/video_feature_20.h5", "w") as file:
        file.update(dict.fromkeys(("vgg", "c3d"), np.ones((2, 20, 4096), np.float32)))
    for number, split in enumerate(("train", "val"), 1):
        row = {"id": number, "video_id": number, "question": "who runs?", "answer": "dog"}
        (directory / f"msvd/{split}_qa.json").write_text(json.dumps([row]))


def run_command(program, *words):
    """Lines of other programs, such as make and pip, are skipped."""
    # Starting workers takes most of a tiny example's time, and other tests cover them.
    in_process = program == "python" or words[:1] in (("extract",), ("embed",), ("sweep",))
    if in_process and "--workers" not in words:
        words += ("--workers", "0")
    if program == "python":
        assert run(runpy.run_path(str(ROOT / words[0]))["main"], words[1:]) == 0, words
    elif program == "reelqa":
        assert main(words) == 0, words


def run_examples(page, directory):
    with chdir(directory):
        for language, code in read_blocks(page, "sh", "python"):
            if language == "python":
                exec(code, {"__name__": __name__})
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    run_command(*shlex.split(line))


@pytest.fixture(scope="module")
def run_page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    write_inputs(directory)
    finished_pages = set()

    def run_once(page):
        if page in finished_pages:
            return
        run_examples(page, directory)
        finished_pages.add(page)

    return run_once


@pytest.mark.downloads
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_blocks(page, "sh", "python") and page != TUTORIAL],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_the_examples_run(page, run_page):
    for required_page in (*FIRST_PAGES, page):
        run_page(required_page)


@pytest.mark.downloads
def test_the_tutorial_runs_on_a_few_clips(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "clips").mkdir()
    for index in range(10):
        name = f"{'fi' if index % 2 else 'no'}{index}_xvid.avi"
        write_synthetic_video(tmp_path / "clips" / name, 0.5, (96, 72), seed=index)

    run_examples(TUTORIAL, tmp_path)

    assert "Gated" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], heading


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_references_match_the_code():
    for file, make in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / file).read_text() == make(), "run `make reference`"

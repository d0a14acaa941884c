"""The examples in the README and the docs run, and their links resolve."""

import re
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.contract.programs import ROOT, add_libraries, run
from tests.contract.run_page import FENCE
from tests.serving import run_server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE_CHAPTERS = sorted((ROOT / "docs" / "guide").glob("[0-9]*.md"))
SERVE_BLOCK = "```console\npdscore serve\n```"


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def has_examples(page):
    return any(block[2] in ("sh", "python") for block in FENCE.finditer(page.read_text()))


def run_page(page, directory, url):
    runner = ROOT / "tests" / "contract" / "run_page.py"
    return run(
        'python -u "$RUNNER" "$PAGE" "$PAGE_URL"', directory, RUNNER=runner, PAGE=page, PAGE_URL=url
    )


@contextmanager
def serve_examples(directory, pages):
    """Serve the store in `directory` and yield its URL. Allow only errors that `pages` show."""
    with run_server(directory / "models") as server:
        yield server.url
        server.process.terminate()
        server.process.wait()
        # Without --fail, curl exits with 0 on HTTP errors.
        errors = [entry for entry in server.read_logs() if entry.get("status", 0) >= 400]
    text = "".join(page.read_text() for page in pages)
    assert [error for error in errors if f'"status": {error["status"]}' not in text] == []


@pytest.mark.system
def test_guide_runs_in_order_from_an_empty_directory(tmp_path):
    url = ""
    with ExitStack() as stack:
        for chapter in GUIDE_CHAPTERS:
            if SERVE_BLOCK in chapter.read_text():
                url = stack.enter_context(serve_examples(tmp_path, GUIDE_CHAPTERS))
            run_page(chapter, tmp_path, url)
    assert url


@pytest.mark.system
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in GUIDE_CHAPTERS and has_examples(page)],
    ids=get_page_id,
)
def test_examples_run(page, demo_directory, tmp_path):
    shutil.copytree(demo_directory, tmp_path, dirs_exist_ok=True)
    add_libraries(tmp_path)
    with serve_examples(tmp_path, [page]) as url:
        run_page(page, tmp_path, url)


@pytest.mark.system
@pytest.mark.parametrize("broken", ["```sh\nfalse | cat\necho on\n```", "```python\nx / 0\n```"])
def test_broken_example_fails(broken, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\nX=1\n```\n```python\nx = 2\n```\n```sh\necho $X\n```\n")
    assert run_page(page, tmp_path, "") == "1\n"
    page.write_text(page.read_text() + broken)
    with pytest.raises(AssertionError, match=r"line 10: this block|ZeroDivisionError"):
        run_page(page, tmp_path, "")


def read_prose(page):
    return FENCE.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)$", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve_to_files_and_headings(page):
    assert find_broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## A `key`'s use\n```sh\n# Comment\n```\n"
        "[a](#a-keys-use) [b](page.md#a-keys-use) [c](#comment) [d](absent.md)\n"
    )
    assert find_broken_links(page) == ["#comment", "absent.md"]


def test_readme_links_to_every_page():
    readme, *other_pages = PAGES
    text = readme.read_text()
    assert [page for page in other_pages if f"]({get_page_id(page)}" not in text] == []

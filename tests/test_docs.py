"""The manual names only what exists: pages, headings, paths, source names and make targets."""

import functools
import pkgutil
import re
import subprocess
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_ROOTS = ("app/", "workers/", "proto/", "common/")
SOURCE_SUFFIXES = (".py", ".proto", ".c", ".h", ".js")
# Spans that look like ours, and belong to other projects or to the data folder.
NOT_OURS = {
    *("Host", "PATH", "DeprecationWarning", "LICENSE"),
    *("service_tier", "safety_identifier", "prompt_cache_key", "max_tool_calls", "cache_control"),
    *("backend.proto", "context_size", "convert_hf_to_gguf.py", "transform_config", "kimi_k2"),
    *("inference_session", "max_retries", "petals.cli.run_server"),
}
DATA_FOLDERS = ("blobs/", "machines/", "nodes/")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def code_spans(page):
    """A column with vLLM's names is left out."""
    text = re.sub(r"(?ms)^\|[^\n]*\| in vLLM \|\n.*?(?=\n\n|\Z)", without_last_column, prose(page))
    return {span for span in re.findall(r"`([^`]+)`", text) if not span.startswith(DATA_FOLDERS)} - NOT_OURS


def without_last_column(table):
    return re.sub(r"(?m)\|[^|\n]*\|$", "|", table[0])


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def repo_files():
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


def source_files():
    return [name for name in repo_files() if name.startswith(SOURCE_ROOTS) and name.endswith(SOURCE_SUFFIXES)]


@functools.cache
def source_words():
    """Without `_compat`, since the manual must not use a deprecated name."""
    names = [name for name in source_files() if "/_compat/" not in name]
    names += ["Makefile", ".env.example", ".ci/run"]
    return {word for name in names for word in re.findall(r"\w+", (ROOT / name).read_text())}


def is_source_word(word):
    """The source derives the names of variables from fields, and those of metrics from shorter stems."""
    field = word.removeprefix("PETALGATE_").lower() if word.startswith("PETALGATE_") else word
    stem = re.sub(r"^(worker|node)_|_total$", "", word)
    return not source_words().isdisjoint({word, field, stem, f"petalgate_{stem}"})


def is_path(span):
    """A source file, a folder with its slash, or anything under one of the repository's top folders."""
    top_folders = tuple({name.partition("/")[0] + "/" for name in repo_files()})
    shaped = re.fullmatch(r"(\.ci/|\w)[\w./-]*", span)
    return bool(shaped) and (span.endswith((*SOURCE_SUFFIXES, ".sh", "/")) or span.startswith(top_folders))


def find_files(path):
    """A path may leave out its leading folders."""
    return [name for name in repo_files() if f"/{path.removesuffix('/')}/" in f"/{name}/"]


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@each_page
def test_paths_exist(page):
    assert sorted(span for span in code_spans(page) if is_path(span) and not find_files(span)) == []


# The names in types.md are transformers', and a script writes it.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "types.md"], ids=lambda page: page.name
)
def test_source_names_exist(page):
    """A name has an underscore or a capital, and may be dotted, as in `Scheduler.add`."""
    names = [span for span in code_spans(page) if re.fullmatch(r"(?=.*[A-Z_])[A-Za-z_][\w.]*", span)]
    unknown = [name for name in names if not is_path(name) and not all(map(is_source_word, name.split(".")))]
    assert sorted(unknown) == []


@each_page
def test_a_name_is_defined_in_the_file_that_is_given_with_it(page):
    """For the form `engine/engine.py:Engine.submit`."""
    missing = []
    for path, name in re.findall(r"`([\w/]+\.py):([\w.]+)`", prose(page)):
        definitions = [rf"(?m)\b(class|def) {part}\b|^{part}\b" for part in name.split(".")]
        texts = [(ROOT / file).read_text() for file in find_files(path)]
        if not any(all(re.search(definition, text) for definition in definitions) for text in texts):
            missing.append(f"{path}:{name}")
    assert missing == []


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    named = re.findall(r"(?m)(?:^|`)make ([a-z][\w-]*)", page.read_text())
    assert sorted(set(named) - targets) == []


def test_the_map_names_every_source_folder_and_no_other():
    tree = re.search(r"(?s)```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text())[1]
    mapped, parents = set(), []
    for indent, folder in re.findall(r"(?m)^( *)(\S+)/ +\S", tree):
        parents[len(indent) // 2 :] = [folder]
        mapped.add("/".join(parents))
    assert sorted({str(PurePosixPath(name).parent) for name in source_files()} - mapped) == []
    assert sorted(folder for folder in mapped if not find_files(folder)) == []


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_the_public_python_names_import_without_a_warning():
    names = re.findall(r"(?m)^\| `([\w.]+:\w+)` \|", (ROOT / "docs/compatibility.md").read_text())
    assert names
    for name in names:
        pkgutil.resolve_name(name)

"""The manual's examples run, and it covers the product and points at what exists."""

import ast
import re
import subprocess

import pytest

from kungfu.cluster.config import read_config_file
from kungfu.cluster.hosts import read_hostfile
from kungfu.collective import Tuning
from support import BIN, ROOT
from support.services import clean_environ, running

README = ROOT / "README.md"
PAGES = {page: page.read_text() for page in [README, *sorted((ROOT / "docs").rglob("*.md"))]}
MANUAL = "\n".join(PAGES.values())
LAYERS = "native", "transport", "collective", "cluster", "api", "cli", "bench"
SOURCES = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def examples(page):
    """The files that a page shows, and its commands in order, each with what it must print."""
    files, commands = {}, []
    blocks = re.findall(r"(?s)(<!-- not run: [^\n]+\n)?```(python|sh)\n(.*?)```", PAGES[page])
    for is_skipped, language, text in blocks:
        if language == "python" and not is_skipped:
            command, name = re.match(r"# (.* )?(\w+\.py)\n", text).groups()
            files[name] = text
            commands += [(command + name, text)] if command else []
        elif not is_skipped:
            commands += [(line, line) for line in text.splitlines()]
    assert all(any(name in command for command, _ in commands) for name in files)
    return files, [(command, re.findall(r"# → (.*)", text)) for command, text in commands]


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)[1]], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    files, commands = examples(page)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    env = clean_environ()
    env["PATH"] = f"{BIN}:{env['PATH']}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for command, expected in commands:
        command = command.replace("node1", "127.0.0.1").replace("node2", "127.0.0.2")
        words = command.partition("#")[0].split()
        if words[0] == "kungfu-bench" and "--predict" not in words:
            words += "--rounds", "1", "--budget", "1ms"
        with running(words, cwd=tmp_path, env=env, **pipes) as process:
            output = process.communicate()[0]
        assert process.returncode == 0 and all(text in output for text in expected), output


def test_the_examples_of_files_load(tmp_path):
    def shown(page, language):
        text = re.search(rf"(?s)```{language}\n(.*?)```", PAGES[ROOT / "docs/reference" / page])[1]
        (tmp_path / "file").write_text(text)
        return tmp_path / "file"

    assert Tuning.load(shown("strategies.md", "json")).strategies[0][3] == "CLIQUE"
    assert [host.slots for host in read_hostfile(shown("launcher.md", "text"))] == [4] * 4
    assert len(read_config_file(str(shown("launcher.md", "json"))).workers) == 2


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(PAGES[target]), (page.name, path, anchor)
    assert [p for p in PAGES if f"({p.relative_to(ROOT)})" not in PAGES[README]] == [README]
    cited = {name for path in SOURCES for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert [name for name in cited if ROOT / name not in PAGES] == []


def test_the_paths_that_the_manual_names_exist():
    named = set(re.findall(rf"`((?:{'|'.join(LAYERS)}|tests)/[\w./]+)`", MANUAL))
    assert len(named) > 30
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_public_name_is_in_the_manual():
    # Horovod's names are listed by family, and its own manual describes them.
    public = [ROOT / "transport/__init__.py", ROOT / "collective/__init__.py"] + [
        path
        for path in (ROOT / "api").rglob("*.py")
        if not re.search(r"/_(?!_init__)|/horovod/", f"/{path.relative_to(ROOT)}")
    ]
    public += (ROOT / "api/tensorflow/ops").glob("_[a-z]*.py")  # It adds up its files' lists.
    missing = [
        (str(path.relative_to(ROOT)), name)
        for path in public
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        for name in ast.literal_eval(node.value)
        if not re.search(rf"\b{re.sub('(_async|Optimizer)$', '', name)}", MANUAL)
    ]
    assert missing == []


def test_the_messages_that_troubleshooting_quotes_are_the_products():
    texts = [
        node.value
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(
        r"^\| `(.*?)` \|", PAGES[ROOT / "docs/guide/troubleshooting.md"], re.MULTILINE
    )
    parts = [part.strip() for message in quoted for part in message.split("…")]
    assert len(quoted) > 10
    assert [part for part in parts if not any(part in text for text in texts)] == []

"""The README's commands run, and the manual covers the product and points at what exists."""

import ast
import re
import subprocess

import pytest

from kungfu.cli.flags import SECTIONS
from kungfu.cli.subcommands import DOCTOR, RESIZE, STATUS
from support import BIN, ROOT
from support.services import clean_environ

README = ROOT / "README.md"
PAGES = {page: page.read_text() for page in [README, *sorted((ROOT / "docs").glob("*.md"))]}
MANUAL = "\n".join(PAGES.values())
LAYERS = "native", "transport", "collective", "cluster", "api", "cli", "bench"
SOURCES = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[README], re.DOTALL)


# The others install and test, which .ci/run does.
COMMANDS = re.findall(r"^(kungfu-.*?) *(?:#.*)?$", "".join(blocks("sh")), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_the_readmes_commands(command, tmp_path):
    for program in blocks("python"):
        (tmp_path / program.split()[1]).write_text(program)
    command = command.replace("node1", "127.0.0.1").replace("node2", "127.0.0.2")
    command += " --rounds 1 --budget 1ms" * command.startswith("kungfu-bench")
    env = clean_environ()
    env["PATH"] = f"{BIN}:{env['PATH']}"
    done = subprocess.run(command.split(), cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr
    if "hello.py" in command:
        size = int(re.search(r"-np (\d+)", command)[1])
        mean = f"{(size - 1) / 2}"
        assert all(
            f"rank {r} of {size}: [{mean} {mean} {mean}]" in done.stdout for r in range(size)
        )


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(PAGES[target]), (page.name, path, anchor)
    assert [page for page in PAGES if f"(docs/{page.name})" not in PAGES[README]] == [README]
    cited = {name for path in SOURCES for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert [name for name in cited if ROOT / name not in PAGES] == []


def test_the_paths_that_the_manual_names_exist():
    named = set(re.findall(rf"`((?:{'|'.join(LAYERS)}|tests)/[\w./]+)`", MANUAL))
    assert len(named) > 30
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_flag_is_in_the_manual():
    flags = [flag for section in SECTIONS.values() for flag in section]
    flags += [flag for command in (DOCTOR, RESIZE, STATUS) for flag in command.flags]
    names = [flag.names.split()[0] for flag in flags]
    assert [name for name in names if not re.search(rf"`--?{name}\b", MANUAL)] == []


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
    quoted = re.findall(r"^\| `(.*?)` \|", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    parts = [part.strip() for message in quoted for part in message.split("…")]
    assert len(quoted) > 20
    assert [part for part in parts if not any(part in text for text in texts)] == []

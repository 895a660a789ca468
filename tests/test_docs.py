"""The README's program runs, and the pages that the docs link to exist."""

import re
import subprocess
import sys

from support import BIN, ROOT


def test_the_first_program(tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "hello.py").write_text(program)
    job = [BIN / "kungfu-run", "-np", "4", sys.executable, "hello.py"]
    output = subprocess.run(job, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert all(f"rank {rank} of 4: [1.5 1.5 1.5]" in output for rank in range(4))


def test_links_lead_to_pages():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    linked = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+\.md)", page.read_text())
    }
    assert linked - {pages[0]} == set(pages[1:])

"""Runs a Markdown page's examples in the current directory: `run_page.py PAGE URL`.

Blocks tagged `sh` or `python` run in order, and share their variables. A block
with `title="NAME"` is saved under that name instead.
"""

import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

FENCE = re.compile(r'^( *)```(\w*)(?: title="(.+?)")?\n(.*?)^\1```$', re.MULTILINE | re.DOTALL)
DOCUMENTED_URL = re.compile(r"http://(127\.0\.0\.1|localhost):8000")
SHELL = """set -aeuo pipefail
source "$0"
trap '{ export -p; declare -f; printf "cd %q\\n" "$PWD"; } >"$0"' EXIT
"""


def run_page(page, url, state_file):
    text, namespace = DOCUMENTED_URL.sub(url, page.read_text()), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        _, language, title, code = block.groups()
        line, code = text.count("\n", 0, block.start()) + 1, textwrap.dedent(code)
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(compile("\n" * line + code, page, "exec"), namespace)
        elif (
            language == "sh" and subprocess.run(["bash", "-c", SHELL + code, state_file]).returncode
        ):
            sys.exit(f"{page.name}, line {line}: this block failed:\n{code}")


if __name__ == "__main__":
    sys.path[0] = ""  # Make the current directory importable, as in an interactive interpreter.
    with tempfile.NamedTemporaryFile() as state_file:
        run_page(Path(sys.argv[1]), sys.argv[2], state_file.name)

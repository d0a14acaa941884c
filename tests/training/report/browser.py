"""Renders a page in Chromium and detects layout problems."""

import html
import json
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import unquote

DESKTOP, PHONE = 1280, 390
PRINT = 680
"""The width inside the margins of an A4 page. At this width the print CSS rules apply."""


def run_chromium(page, *flags):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
        command += ["--hide-scrollbars", f"--user-data-dir={profile}", *flags, Path(page).as_uri()]
        return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout.decode()


def find_layout_problems(path, width, setup=""):
    """Return messages on clipped, overlapping or tiny labels, hidden columns and broken links.

    The JavaScript `setup` runs first, with the page's document as `page`.
    """
    script = Path(__file__).with_name("layout.js").read_text("utf-8")
    return evaluate_script(path, f"{setup};{script}; return [...pageProblems(page)];", width)


def evaluate_script(path, body, width=DESKTOP):
    """Return the result of the JavaScript function `body`, whose `page` is the loaded document."""
    page = Path(path).read_text("utf-8")
    if width == PRINT:
        page = page.replace("@media screen", "@media not all").replace("@media print", "@media all")
    # Use an iframe: a window has a minimum width, and the page's CSP forbids other scripts.
    script = f"""window.onload = () => {{
      const result = (page => {{ {body} }})(document.querySelector("iframe").contentDocument);
      document.body.textContent = `RESULT${{encodeURIComponent(JSON.stringify(result))}}RESULT`;
    }};"""
    frame = f'<iframe width="{width}" height="800" srcdoc="{html.escape(page)}"></iframe>'
    harness = Path(path).with_suffix(f".{width}.html")
    harness.write_text(
        f'<!doctype html><meta charset="utf-8"><script>{script}</script>{frame}', "utf-8"
    )
    return json.loads(unquote(run_chromium(harness, "--dump-dom").split("RESULT")[-2]))

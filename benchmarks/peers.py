"""Virtual environments for the peers, isolated from the product's."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).parent


def ensure_peer_python(name: str) -> Path:
    """Return the interpreter for `requirements/<name>.txt`, creating its venv on first use."""
    requirements = BENCHMARKS_DIRECTORY / "requirements" / f"{name}.txt"
    venv_directory = BENCHMARKS_DIRECTORY / ".peers" / name
    python, installed = venv_directory / "bin" / "python", venv_directory / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing the peers in {requirements.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python

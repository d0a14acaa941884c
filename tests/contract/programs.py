"""Runs the programs that `.ci/contract-tools` installs."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".ci" / "tools"


def build_environment(**variables):
    """Build an environment with this pdscore first on PATH, followed by the generators."""
    assert TOOLS.is_dir(), "Run .ci/contract-tools first."
    directories = [Path(sys.executable).parent, TOOLS / "python/bin", TOOLS / "node_modules/.bin"]
    directories.append(TOOLS / "kotlin/libexec/kotlin/bin")
    (generator,) = TOOLS.glob("python/lib/*/site-packages/openapi_generator_cli/*.jar")
    return {name: value for name, value in os.environ.items() if "PDSCORE_" not in name} | {
        "PATH": os.pathsep.join([*map(str, directories), os.environ["PATH"]]),
        # The generator's jar bundles Jackson, the only other dependency of its clients.
        "CLASSPATH": f"{generator}:/usr/share/java/jakarta-annotation-api.jar",
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # Quicker to start.
        "LC_ALL": "C.UTF-8",
        **{name: str(value) for name, value in variables.items()},
    }


def run(script, directory, **variables):
    """Run the shell `script` in `directory` and return its stdout."""
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=directory,
        env=build_environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, f"{script}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def add_libraries(directory):
    """Link the dependencies of generated clients into `directory`."""
    for package in TOOLS.glob("python/lib/*/site-packages/attr*"):
        (directory / package.name).symlink_to(package)
    (directory / "package.json").write_text('{"type": "module"}')
    (directory / "node_modules").symlink_to(TOOLS / "node_modules")

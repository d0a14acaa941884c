import json
import sys

import pytest

from pdscore.cli.main import main
from tests.training.datasets import generate_loans


@pytest.fixture
def pdscore(tmp_path, monkeypatch, capsys):
    """A function that runs a command in a directory with loans.csv and returns its output."""
    monkeypatch.chdir(tmp_path)
    generate_loans(2_000).write_csv("loans.csv")

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["pdscore", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == code, err
        return json.loads(out) if "--json" in arguments else out + err

    return run

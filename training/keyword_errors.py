"""Replace CLI flags with Python keywords in the errors of the Python API."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pdscore.scoring.errors import PDScoreError
from pdscore.training.io.options import ReadOptions
from pdscore.training.options import OPTIONS

_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)\b")


@contextmanager
def use_keywords_in_errors() -> Iterator[None]:
    """Rewrite `--weight` as `weight=` in a `PDScoreError`. Also usable as a decorator."""
    try:
        yield
    except PDScoreError as error:
        error.args = (_FLAG.sub(_format_keyword, str(error)),)
        raise


def _format_keyword(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    if name in ReadOptions.model_fields:
        return f'`reading["{name}"]`'
    return f"`{name}=`" if name in OPTIONS or name in ("config", "one_loan_a_row") else flag[0]

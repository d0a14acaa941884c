"""Overwrite the stale copies that SQLite leaves in a page when it moves rows to another.

VACUUM would remove them too, but it blocks all writers while it rewrites the file. Only the bytes
between a page's cell pointers and its cells are written, and SQLite never reads those: see
"B-tree Pages" in sqlite.org/fileformat.html.
"""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

_PAGES_PER_LOCK = 500
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By the first byte of a b-tree page, which gives its type."""


def zero_unused_space(
    file: BinaryIO,
    page_size: int,
    lock_file: Callable[[], AbstractContextManager[None]],
    invalidate_caches: Callable[[], None],
) -> None:
    """Zero the unused space of the b-tree pages in `file`.

    `lock_file` must hold the write lock, with the whole write-ahead log checkpointed.
    `invalidate_caches` must make other connections drop their cached pages.
    """
    with lock_file():
        offsets = range(page_size, os.fstat(file.fileno()).st_size, page_size)
    dirty_offsets = [offset for offset in offsets if _find_stale_bytes(file, offset, page_size)]
    for start in range(0, len(dirty_offsets), _PAGES_PER_LOCK):
        with lock_file():
            for offset in dirty_offsets[start : start + _PAGES_PER_LOCK]:
                if stale_bytes := _find_stale_bytes(file, offset, page_size):
                    file.seek(stale_bytes.start)
                    file.write(bytes(len(stale_bytes)))
            invalidate_caches()
        os.fsync(file.fileno())
        time.sleep(0.005)  # SQLite's lock has no queue, so writers would starve.


def _find_stale_bytes(file: BinaryIO, offset: int, page_size: int) -> range | None:
    """Return the file range of the unused space in the page at `offset`, unless it is all zero."""
    file.seek(offset)
    page = file.read(page_size)
    if len(page) < page_size or page[0] not in _HEADER_BYTES:
        return None
    start = _HEADER_BYTES[page[0]] + 2 * int.from_bytes(page[3:5])
    unused = page[start : int.from_bytes(page[5:7]) or 65536]
    if unused == bytes(len(unused)):
        return None
    return range(offset + start, offset + start + len(unused))

"""API keys: each caller's identity, scopes and access to other callers' decisions.

An entry is `caller:secret`, then any scopes and `grant=CALLER` tokens, separated by spaces.
"""

import asyncio
import errno
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pdscore.scoring.errors import SettingsError
from pdscore.service.logging import log
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.settings import ServiceSettings

KeyScope = Literal["score", "decide", "explain", "outcomes", "overrides", "monitoring", "metrics"]
SCOPES: tuple[KeyScope, ...] = get_args(KeyScope)
DEFAULT_SCOPES = frozenset(SCOPES) - {"metrics"}
"""For a key that lists no scopes. Comparing two metrics scrapes can reveal another caller's PD."""
RELOAD_SECONDS = 1.0

_CONFLICT_MESSAGE = "has another caller's secret, or other scopes for it."
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_ENTRY_PATTERN = re.compile(r"([^:\x00-\x1f\x7f]{1,255}):\s*([\x21-\x7e]+)(\s.*)?")


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    scopes: frozenset[str]
    accessible_callers: frozenset[str] | None
    """The callers whose decisions it may access, including itself. None means all callers."""
    unrestricted: bool
    """True if its key lists no scopes, which also permits the routes that declare no scope."""


LOCAL = Caller(
    "local", frozenset(SCOPES), accessible_callers=frozenset({"local"}), unrestricted=True
)
"""The caller of every request when API keys are disabled."""


class Keys:
    """The keys in `PDSCORE_API_KEYS` and in the key file."""

    def __init__(self, settings: ServiceSettings, metrics: ServiceMetrics) -> None:
        self._file = settings.api_keys_file
        self._metrics = metrics
        self._static_callers: dict[bytes, Caller] = {}
        entries = settings.api_keys.split(",") if settings.api_keys.strip() else []
        for position, entry in enumerate(entries, 1):
            location = f"Entry {position} of PDSCORE_API_KEYS"
            secret, caller = _parse_entry(entry, location)
            if self._static_callers.setdefault(secret, caller) != caller:
                raise SettingsError(f"{location} {_CONFLICT_MESSAGE}")
        self._callers: dict[bytes, Caller] = {}
        self._callers, errors = self._read_callers()
        if errors:
            raise SettingsError(errors[0])
        metrics.set_key_file_invalid(False)
        # With a key file, keys are required even while it is empty.
        self.enabled = bool(self._callers or self._file)

    def find_caller(self, authorization: bytes) -> Caller | None:
        """Return the caller whose secret is in the `authorization` header, or None.

        A dict compares bytes only after their salted hashes match, so the lookup time does not leak
        a prefix of a secret.
        """
        scheme, _, secret = authorization.partition(b" ")
        return self._callers.get(secret.lstrip()) if scheme.lower() == b"bearer" else None

    async def poll_changes(self) -> None:
        """Reload the key file every `RELOAD_SECONDS`. Its valid lines apply even if others fail."""
        previous_errors: list[str] = []
        while self._file:
            await asyncio.sleep(RELOAD_SECONDS)
            callers, errors = await asyncio.to_thread(self._read_callers)
            if (callers, errors) != (self._callers, previous_errors):
                if errors:
                    log("error", "keys_load_failed", message=errors[0], keys=len(callers))
                else:
                    log("info", "keys_loaded", keys=len(callers))
            self._callers, previous_errors = callers, errors
            self._metrics.set_key_file_invalid(bool(errors))

    def _read_callers(self) -> tuple[dict[bytes, Caller], list[str]]:
        """Return the callers to accept, by secret, and a message for each error in the key file."""
        try:
            text = self._file.read_text("utf-8-sig", "replace") if self._file else ""
        except OSError as error:
            # A process that is out of descriptors or memory has no evidence that the file changed.
            callers = self._callers if error.errno in _RESOURCE_ERRNOS else self._static_callers
            return callers, [f"Cannot read the key file {self._file}. {error.strerror}."]
        callers, errors = dict(self._static_callers), []
        conflicting_secrets = set()
        for position, line in enumerate(text.splitlines(), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            location = f"Line {position} of {self._file}"
            try:
                if "\N{REPLACEMENT CHARACTER}" in line:
                    raise SettingsError(f"{location} is not UTF-8 text.")
                entries = [_parse_entry(entry, location) for entry in line.split(",")]
            except SettingsError as error:
                errors.append(str(error))
                entries = list(_filter_loaded_keys(line, self._callers))
            for secret, caller in entries:
                if callers.setdefault(secret, caller) != caller:
                    errors.append(f"{location} {_CONFLICT_MESSAGE}")
                    conflicting_secrets.add(secret)
        for secret in conflicting_secrets:
            del callers[secret]
        return callers | self._static_callers, errors


def _filter_loaded_keys(line: str, loaded: dict[bytes, Caller]) -> Iterator[tuple[bytes, Caller]]:
    """Yield the `loaded` keys that the invalid `line` still lists, so a typo causes no outage.

    Each key retains only the scopes and grants that it already has and that `line` still lists.
    """
    for text in re.split(r"(?:^|[\s,])#", line)[0].split(","):
        entry = _ENTRY_PATTERN.fullmatch(text.strip())
        if not entry:
            continue
        secret, tokens = entry[2].encode(), (entry[3] or "").split()
        caller = loaded.get(secret)
        if caller is None or caller.name != entry[1].strip():
            continue
        grants = {token.removeprefix("grant=") for token in tokens if token.startswith("grant=")}
        if "*" not in grants:
            accessible_callers = frozenset({caller.name, *grants})
            caller = replace(
                caller,
                accessible_callers=accessible_callers
                & (caller.accessible_callers or accessible_callers),
            )
        if scopes := [token for token in tokens if not token.startswith("grant=")]:
            caller = replace(caller, scopes=caller.scopes.intersection(scopes), unrestricted=False)
        else:
            caller = replace(caller, scopes=caller.scopes & DEFAULT_SCOPES)
        yield secret, caller


def _parse_entry(text: str, location: str) -> tuple[bytes, Caller]:
    """Parse `text` into a secret and its caller. Errors omit `text`, which may contain a secret."""
    entry = _ENTRY_PATTERN.fullmatch(text.strip())
    if not entry:
        raise SettingsError(
            f"{location} is not `caller:secret`. A secret is ASCII, with no space or comma, "
            "and any scopes follow it, separated by spaces."
        )
    # `risk:$SECRET monitoring` with the variable unset would be a key to every route.
    if entry[2] in SCOPES or entry[2].startswith("grant="):
        raise SettingsError(f"{location} has a scope or a grant where its secret should be.")
    try:
        tokens = shlex.split(entry[3] or "")
    except ValueError:
        raise SettingsError(f"{location} has a quotation mark that is not closed.") from None
    grants = {token.removeprefix("grant=") for token in tokens if token.startswith("grant=")}
    scopes = frozenset(token for token in tokens if not token.startswith("grant="))
    if "" in grants or not scopes.issubset(SCOPES):
        raise SettingsError(
            f"{location} has a token after its secret that is neither `grant=CALLER` nor a scope: "
            f"{', '.join(SCOPES)}."
        )
    name = entry[1].strip()
    accessible_callers = None if "*" in grants else frozenset({name, *grants})
    return entry[2].encode(), Caller(name, scopes or DEFAULT_SCOPES, accessible_callers, not scopes)

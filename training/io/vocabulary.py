"""Match column names and category levels against the term lists in `vocabulary.toml`."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib import resources
from itertools import chain, pairwise

from pdscore.training.io.names import MAX_COLUMNS

_MAX_TEXT_LENGTH = 500
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, kana, Han and Hangul. Each character is a token, so terms match inside compounds."""
_TOKEN = re.compile(
    rf"[{_UNSPACED_SCRIPTS}]|(?:[^\W\d_{_UNSPACED_SCRIPTS}]|[\u0900-\u0963*])+"
)  # `\w` lacks Devanagari's vowel signs.
_DIACRITICS = re.compile("[\u0300-\u036f\u064b-\u065f\u0640\u0670\u093c]")
_ARABIC_ARTICLE = re.compile(r"(?<![^\W_])\u0627\u0644(?=\w\w)")
_BASE_LETTERS = str.maketrans("łđø\u0131ةى", "ldoi\u0647ي") | str.maketrans({"æ": "ae"})
_ASCII_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe"})


class Vocabulary:
    """The built-in term lists, extended by the `vocabulary` setting."""

    def __init__(self, extra_terms: Mapping[str, Sequence[str]] | None = None) -> None:
        self._extra_terms = extra_terms or {}

    def get_pattern(self, key: str) -> re.Pattern[str]:
        """Return the pattern that matches any term of the list `key` in normalized text."""
        return _compile_list(key, tuple(self._extra_terms.get(key, ())))

    def has_term(self, key: str, text: str) -> bool:
        """Return whether `text` contains a term of the list `key`, as whole words."""
        return bool(self.get_pattern(key).search(normalize_text(text)))

    def has_extra_term(self, key: str, text: str) -> bool:
        """Return whether `text` contains a term that the config added to the list `key`."""
        terms = tuple(self._extra_terms.get(key, ()))
        return bool(terms and _compile_terms(terms).search(normalize_text(text)))

    def is_term(self, key: str, text: str) -> bool:
        """Return whether the whole of `text` is a term of the list `key`."""
        return bool(self.get_pattern(key).fullmatch(normalize_text(text)))

    def remove_terms(self, key: str, text: str) -> str:
        """Return `text`, normalized, without the terms of the list `key`."""
        return " ".join(self.get_pattern(key).sub("", normalize_text(text)).split())


BUILT_IN_VOCABULARY = Vocabulary()


def is_open_label(label: str, vocabulary: Vocabulary = BUILT_IN_VOCABULARY) -> bool:
    """Return whether the status `label` means that a loan is still running."""
    return vocabulary.is_term("open_labels", label)


def is_closed_label(label: str, vocabulary: Vocabulary = BUILT_IN_VOCABULARY) -> bool:
    """Return whether the status `label` means that a loan was repaid in full."""
    return any(vocabulary.is_term(key, label) for key in ("closed_labels", "prepaid_labels"))


def is_unbooked_label(label: str, vocabulary: Vocabulary = BUILT_IN_VOCABULARY) -> bool:
    """Return whether the status `label` marks a row that is no loan, or is excluded on purpose."""
    return vocabulary.is_term("unbooked_labels", label)


def validate_terms(extra_terms: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Return `extra_terms`, or raise ValueError for an unknown list or a term with no letters."""
    for key, terms in extra_terms.items():
        if key not in (keys := list(load_term_lists())):
            raise ValueError(f"{key} is not a term list; expected one of {', '.join(keys)}")
        for term in terms:
            if not all(map(normalize_text, term.split("|"))):
                raise ValueError(f'"{term}" in {key} needs letters: digits and signs are ignored')
    return extra_terms


@cache
def load_term_lists() -> dict[str, dict[str, list[str]]]:
    """Return the built-in terms, by list and language."""
    path = resources.files(__package__) / "vocabulary.toml"
    return tomllib.loads(path.read_text("utf-8"))


@lru_cache(maxsize=MAX_COLUMNS)
def normalize_text(text: str) -> str:
    """Return the lower-case words of `text`, without diacritics: `ÂgeClient2` is "age client"."""
    text = unicodedata.normalize("NFKC", text[:_MAX_TEXT_LENGTH]).replace("*", " ")
    spaced = "".join(
        f"{current} " if current.islower() and following.isupper() else current
        for current, following in pairwise(f"{text} ")
    )
    return " ".join(_tokenize(re.sub(r"(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", spaced)))


def _tokenize(text: str) -> list[str]:
    text = _DIACRITICS.sub("", unicodedata.normalize("NFKD", text).casefold())
    text = unicodedata.normalize("NFC", text).translate(_BASE_LETTERS)
    return _TOKEN.findall(_ARABIC_ARTICLE.sub("", text))


@lru_cache(maxsize=256)
def _compile_list(key: str, extra_terms: tuple[str, ...]) -> re.Pattern[str]:
    return _compile_terms((*chain.from_iterable(load_term_lists()[key].values()), *extra_terms))


@lru_cache(maxsize=256)
def _compile_terms(terms: tuple[str, ...]) -> re.Pattern[str]:
    terms += tuple(term.translate(_ASCII_DIGRAPHS) for term in terms)
    # Longest first, so that `remove_terms` removes a phrase rather than its first word.
    patterns = map(_translate_term, sorted(dict.fromkeys(terms), key=len, reverse=True))
    return re.compile(rf"(?<!\S)(?:{'|'.join(patterns)})(?!\S)")


def _translate_term(term: str) -> str:
    """Translate the term syntax, which `vocabulary.toml` describes, to a regular expression."""
    tokens = [
        "|".join(" ?".join(_tokenize(alternative)) for alternative in token.split("|"))
        for token in term.split()
    ]
    pattern = " ?".join(f"(?:{token})" if "|" in token else token for token in tokens if token)
    return "^" * term.startswith("^") + pattern.replace("*", r"\S*") + "$" * term.endswith("$")

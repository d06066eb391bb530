"""What counts as a word in any script, with or without spaces and combining marks."""

import unicodedata
from collections.abc import Iterable

import regex

_UNSPACED = "".join(
    rf"\p{{Script={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
)
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_CHARACTER = regex.compile(r"\S\p{M}*")
_ASIDE = regex.compile(r"[<\[][^>\]]*[>\]]|\([^)]+\)")
# Arabic and Hebrew vowel points and Cyrillic stress marks, which writers put in or leave out at will.
_OPTIONAL = regex.compile(
    r"[\u0640\u064b-\u0652\u0670\p{Cf}\p{Variation_Selector}]|(?=\p{Hebrew})\p{M}|(?<=\p{Cyrillic})\u0301"
)
_SYMBOL = regex.compile(r"[\p{S}\p{P}\u200b]")
_BEYOND_WHISPER = regex.compile(rf"[\p{{M}}\p{{Cf}}\u0640{_UNSPACED}]")


def _languages(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


ENGLISH = _languages("en english")
BY_CHARACTER = _languages(
    "zh chinese mandarin yue cantonese ja japanese th thai lo lao km khmer my myanmar burmese bo tibetan"
)
"""The languages that are written without spaces, by Whisper's codes and names."""
_DOTLESS_I = _languages("tr turkish az azerbaijani")
_WITH_MARKS = _languages("ar arabic fa persian ur urdu he hebrew yi yiddish")


def words(text: str) -> list[str]:
    """Splits at spaces. In a script that has none, each character with its marks is a word.

    >>> words("用 GPU 跑 it's")
    ['用', 'GPU', '跑', "it's"]
    """
    return text.split() if text.isascii() else _WORD.findall(text)


def spoken_units(text: str, language: str) -> list[str]:
    """The words or characters that an error rate counts, without case, punctuation and asides in brackets."""
    language = language.lower()
    text = unicodedata.normalize("NFKC", _ASIDE.sub("", text))
    if language in _DOTLESS_I:
        text = text.replace("I", "ı")
    text = _OPTIONAL.sub("", _SYMBOL.sub(" ", text.replace("İ", "i").lower()))
    return _CHARACTER.findall(text) if language in BY_CHARACTER else words(text)


def needs_own_normalizer(language: str, transcripts: Iterable[str]) -> bool:
    """Whether Whisper's normalizer would miscount: it breaks words at marks, and finds none without spaces."""
    language = language.lower()
    if language in ENGLISH:
        return False
    return language in BY_CHARACTER | _DOTLESS_I | _WITH_MARKS or any(
        _BEYOND_WHISPER.search(unicodedata.normalize("NFKC", text.lower())) for text in transcripts
    )

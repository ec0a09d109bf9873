"""The notation in which rules quote a program's message.

    <name>   a value, whose form is given in the table of values
    {a|b}    either text
    ...      up to 300 characters of the same line
    '        any quotation mark
    a space  any white space, so that a wrapped or joined line still matches

Every part has a bounded length, so matching takes linear time whatever the log holds.
"""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass

_PARTS = re.compile(r"(<[a-z_]+>|\{[^{}]*\}| ?\.\.\. ?)")
_BEFORE_CORE = re.compile(rf"^(?:{_PARTS.pattern}|[ '])+")
_QUOTE = "(?:\\\\?['\"`]|\u2018|\u2019)"
_LETTERS = (string.ascii_letters + "_").encode()
_ONLY_LETTERS = bytes(byte if byte in _LETTERS else ord(" ") for byte in range(256))


class Vocabulary:
    """The distinct words of a text. A log repeats itself, so these are far quicker to search."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.words = set(text.translate(_ONLY_LETTERS).split())
        self.joined = b" ".join(self.words)


@dataclass(frozen=True, eq=False)
class Wording:
    """Any text that `pattern` matches has all of `words`, and each of `fragments` within some word.

    `core` is the pattern from its first plain character on: `re` finds those many times faster.
    """

    text: str
    pattern: re.Pattern[bytes]
    core: re.Pattern[bytes]
    words: frozenset[bytes]
    fragments: tuple[bytes, ...]

    def may_be_in(self, known: Vocabulary) -> bool:
        return (
            self.words <= known.words
            and all(fragment in known.joined for fragment in self.fragments)
            and self.core.search(known.text) is not None
        )


def compile_wording(text: str, values: Mapping[str, str]) -> Wording:
    parts = _PARTS.split(text)
    pattern = _pattern(text, values)
    core = re.compile(_pattern(_BEFORE_CORE.sub("", text), values).encode())
    if text.startswith("<"):
        pattern = r"(?<![^\s'\"(])" + pattern
    if text[-1].isdigit():
        pattern += r"(?!\d)"
    # A word at either end of a literal part may go on in the log.
    pieces = [part.encode().translate(_ONLY_LETTERS).split(b" ") for part in parts[::2]]
    words = frozenset(word for piece in pieces for word in piece[1:-1] if word)
    ends = {word for piece in pieces for word in (piece[0], piece[-1]) if word}
    return Wording(
        text, re.compile(pattern.encode()), core, words, tuple(sorted(ends, key=len, reverse=True))
    )


def _pattern(text: str, values: Mapping[str, str]) -> str:
    parts = enumerate(_PARTS.split(text))
    return "".join(_special(part, values) if n % 2 else _literal(part) for n, part in parts)


def _special(part: str, values: Mapping[str, str]) -> str:
    if part.startswith("<"):
        return f"(?P{part}{values[part[1:-1]]})"
    if part.startswith("{"):
        return f"(?:{'|'.join(map(_literal, part[1:-1].split('|')))})"
    return r"[^\n]{0,300}?"


def _literal(text: str) -> str:
    return r"\s{1,40}".join(re.escape(word).replace("'", _QUOTE) for word in text.split(" "))

"""Matching that survives wrapping, flattening and Markdown.

All three only add or remove spaces, line breaks and a few marks. So patterns are matched against the text with
those taken out, and whatever must be quoted exactly is looked up again in the original.
"""

import re
import string
from array import array
from collections import Counter
from functools import cache, cached_property
from itertools import compress
from unicodedata import category

# Encoding turns every non-ASCII character into one "?", which drops box drawing and smart quotes as well.
IGNORED = bytes(range(33)) + b"\x7f_`*\\|<>\"'?"
LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
SAMPLED_LINES = 40  # to find the width of the terminal
_KEPT = bytes(code not in IGNORED for code in range(256))
_PLAIN_WORDS = re.compile(r"^[a-z0-9]*(?![?*{])|^")  # "error" in "errors?"


@cache
def phrase(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that is written as the message reads. Case, spaces and underscores in it don't count."""
    return re.compile(_squeezed(pattern))


def _squeezed(pattern: str) -> str:
    return pattern.lower().replace(" ", "").replace("_", "")


@cache
def _openings(pattern: str) -> list[str]:
    """Plain words, one of which every match holds: "nccl (error|timeout)" has "nccl", and "a|b" has both."""
    outside = re.sub(r"\\.|\[[^]]*]", ".", _squeezed(pattern))  # without escapes and classes
    for _ in range(outside.count("(")):
        outside = re.sub(r"\([^()]*\)", ".", outside)  # and without groups, innermost first
    return [_PLAIN_WORDS.findall(choice)[0] for choice in outside.split("|")]


class Squeezed:
    """Text as written (`raw`) and as matched (`text`)."""

    def __init__(self, raw: str) -> None:
        self.raw = raw

    @cached_property
    def text(self) -> str:
        return self.raw.encode("ascii", "replace").translate(LOWER_CASE, IGNORED).decode()

    @cached_property
    def _origins(self) -> "array[int]":
        kept = self.raw.encode("ascii", "replace").translate(_KEPT)
        origins = array("I", compress(range(len(kept)), kept))
        origins.append(len(kept))
        return origins

    def origin(self, index: int) -> int:
        """Where a character of `text` stands in `raw`."""
        return self._origins[index]

    def after(self, index: int) -> int:
        """The place in `raw` just past the first `index` characters of `text`."""
        return self._origins[index - 1] + 1 if index else 0

    def may_hold(self, pattern: str) -> bool:
        """Without compiling it, since compiling every rule would slow the command on a short log."""
        return any(words in self.text for words in _openings(pattern))

    def find(self, pattern: str, within: int | None = None) -> re.Match[str] | None:
        """The first match, looking only at the first `within` characters, or the last ones if it is negative."""
        if not self.may_hold(pattern):
            return None
        if within is not None and within < 0:
            return phrase(pattern).search(self.text, max(0, len(self.text) + within))
        return phrase(pattern).search(self.text, 0, len(self.text) if within is None else within)

    def number(self, pattern: str) -> int | None:
        return int(match[1]) if (match := self.find(pattern)) else None

    def name(self, match: re.Match[str], group: int = 1) -> str:
        """A group that holds identifiers, with their case and underscores back."""
        written = self.raw[self.after(match.start(group)) : self.origin(match.end(group))]
        # Letters and marks of any script stay. Quotes, box drawing and whatever wrapping added go.
        return "".join(char for char in written if char in "_.,:/-" or category(char)[0] in "LMN")

    def rest(self, match: re.Match[str], most: int) -> str:
        """What follows a match as written, with lines that a terminal broke mid-word joined again."""
        start = self.after(match.end())
        *broken, last = self.raw[start : start + most].split("\n")
        width = self._wrap_width()
        lengths = [len(line) for line in broken]
        if lengths:
            lengths[0] += start - self.raw.rfind("\n", 0, start) - 1
        return (
            "".join(line if size == width else line + "\n" for line, size in zip(broken, lengths, strict=True)) + last
        )

    def _wrap_width(self) -> int | None:
        lines = self.raw.split("\n", SAMPLED_LINES)[1:-1]
        width = max(map(len, lines), default=0)
        full = Counter(map(len, lines))[width]
        # Lines that were wrapped between words seldom fill the width exactly.
        return width if full >= 2 and 2 * full >= len(lines) else None

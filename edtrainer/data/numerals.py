"""Read numbers as people and spreadsheets write them, such as 0,5 and 1,234.5 and (7)."""

import re
import unicodedata
from collections.abc import Iterable

_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SPACED = re.compile(r"-?\d{1,3}([ '\u2019]\d{3})+([.,]\d+)?")
_WRITTEN_WITH = {
    ".": re.compile(r"-?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d*\.\d+(e[-+]?\d+)?)"),
    ",": re.compile(r"-?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d*,\d+(e[-+]?\d+)?)"),
}


class Numeral(str):
    """A cell such as 1.250, with the decimal mark that its table uses, if that is known."""

    mark: str | None


def numeral(cell: str, mark: str | None) -> Numeral:
    marked = Numeral(cell)
    marked.mark = mark
    return marked


def is_ambiguous(cell: str) -> bool:
    """Whether a cell's one point or comma may mark either decimals or thousands."""
    return len(cell) < 16 and bool(_AMBIGUOUS.fullmatch(_tidied(cell)))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that these cells show, unless they show none or both."""
    texts = [_tidied(cell) for cell in cells if len(cell) < 40 and not is_ambiguous(cell)]
    marks = [mark for mark, pattern in _WRITTEN_WITH.items() if any(map(pattern.fullmatch, texts))]
    return marks[0] if len(marks) == 1 else None


def to_number(cell: str) -> float:
    """Raise ValueError if it is no number, and LookupError if it could be two."""
    text = _tidied(cell)
    if _SPACED.fullmatch(text):
        return float(re.sub(r"[^-\d.]", "", text.replace(",", ".")))
    if not is_ambiguous(text):
        mark = decimal_mark([text]) or "."
        if not _WRITTEN_WITH[mark].fullmatch(text):
            return float(text)
    elif not (mark := getattr(cell, "mark", "." if "." in text else "") or ""):
        raise LookupError(cell)
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def _tidied(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\u2212", "-").removeprefix("+")
    if text.startswith("(") and text.endswith(")"):  # Accountants write a negative number in two ways.
        return "-" + text[1:-1]
    return "-" + text[:-1] if text.endswith("-") else text

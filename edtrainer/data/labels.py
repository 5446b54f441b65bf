"""Rows whose answer is labelled good or bad."""

from typing import Any

from edtrainer.data.records import BadRow, Unlearnable
from edtrainer.data.values import as_flag
from edtrainer.io.errors import UserError

# With one of these false on a conversation, `auto` takes all the rows as labelled.
LABEL_COLUMNS = {"label", "kto_tag", "desirable", "is_desirable"}
_GOOD_WORDS = ("desirable", "good", "chosen", "correct", "right", "thumbs_up", "👍")
BAD_WORDS = ("-1", "undesirable", "bad", "rejected", "incorrect", "wrong", "thumbs_down", "👎")


class BadAnswer(Unlearnable):
    """A row whose `column` marks it as bad, given to an objective that would learn it as good."""

    column = ""


class HasLabels(UserError):
    """Rows of any shape were asked for, and in `column` they turn out to be marked good or bad."""

    column: str


def bad_answer(column: str, value: Any, has_prompt: bool) -> BadAnswer:
    way = ", or pass --objective kto" + f" --columns label={column}" * (column != "label")
    problem = BadAnswer(
        f"field `{column}` is {value}, which marks a bad example, and it would be learned as a good one.\n"
        f"Leave such rows out{way * has_prompt}. If it has no bearing, pass --ignore-fields {column}"
    )
    problem.column = column if has_prompt else ""
    return problem


def notice_labels(problem: BadRow, message: str) -> None:
    if isinstance(problem, BadAnswer) and problem.column in LABEL_COLUMNS:
        found = HasLabels(message)
        found.column = problem.column
        raise found from None


def is_good(label: Any) -> bool:
    flag, word = as_flag(label), str(label).strip().lower()
    if flag is None and word not in (*_GOOD_WORDS, *BAD_WORDS):
        raise BadRow(
            f"field `label` is {label!r:.40}, and must be true or false.\n"
            "If that column does not say whether an answer is good, name it in --ignore-fields"
        )
    return word in _GOOD_WORDS if flag is None else flag


def balance(good: int = 0, bad: int = 0) -> list[str]:
    """Say how many there are of each, and which weight evens them if one has a third more."""
    found = f"{good:,} answers are labelled good and {bad:,} bad"
    if not (good and bad) or 3 / 4 <= good / bad <= 4 / 3:
        return [found] if good or bad else []
    option = "undesirable" if good > bad else "desirable"
    return [f"{found}; --preference.{option}-weight {max(good / bad, bad / good):.3g} balances them"]

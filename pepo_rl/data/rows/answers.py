"""Finds the answers that a spreadsheet has rewritten."""

import re

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_MADE_A_DATE = re.compile(rf"\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d")  # what 1/2 and 2-3 turn into
# Decimal commas, rounded long numbers, dates in digits, and accountants' negatives.
_MADE_ANOTHER_NUMBER = re.compile(
    r"-?[\d.\s]*\d,(\d\d?|\d{4,})|-?0,\d+|-?\d[.,]\d+E\+\d+"
    r"|(\d\d?[./]\d\d?[./](\d\d){1,2}|\d{4}-\d\d-\d\d)( 0?0:00(:00)?)?|\(\d[\d.]*\)|\d[\d.]*-"
)


def was_rewritten(answer: str, *, in_table: bool, is_math: bool) -> bool:
    """Whether it looks like a spreadsheet's work. Elsewhere, 3,5 is more often two roots."""
    if len(answer) > 40 or not (in_table or is_math):
        return False
    return bool(
        _MADE_A_DATE.fullmatch(answer) or (in_table and is_math and _MADE_ANOTHER_NUMBER.fullmatch(answer))
    )

"""Reads the text of one table cell as a number, a list of numbers, a time or a category."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from datetime import date, datetime
from functools import lru_cache

GAP_WORDS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "\\N", "None", "NaN", "nan", "NaT", "?"})
"""The ways in which databases, spreadsheets and pandas write a missing value, which this package calls a gap."""

AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
"""Matches a number such as 12.400, whose mark could be a decimal mark or a thousands separator."""

DAY_SECONDS = 86_400
YEAR_SECONDS = 31_556_952

_LOWER_CASE_GAP_WORDS = frozenset(word.lower() for word in GAP_WORDS)
_FLAG_WORDS = {"true": 1.0, "t": 1.0, "yes": 1.0, "false": 0.0, "f": 0.0, "no": 0.0}
_PLAIN_NUMBER = re.compile(r"[-+]?((\d+(?P<mark>[.,])?\d*|(?P<first>[.,])\d+)(e[-+]?\d+)?|inf(inity)?)")
_GROUPED_NUMBER = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<group>[., '\u2019])\d{3}((?P=group)\d{3})*((?!(?P=group))(?P<mark>[.,])\d+)?"
)
_CURRENCY_SIGN = re.compile(r"[A-Z]{0,2}[$£¥฿\u20a0-\u20c0]")  # the range holds €, ₹, ₩ and others
_AMOUNT = re.compile(r"(?P<minus>[-(]?)\+? *(?P<digits>\.?\d[\d.,' \u2019]*)\)?")
_DECORATED_NUMBER = re.compile(
    r"[-+(]*[$€£¥₹] ?-?\d[\d., ]*\)?"  # $5
    r"|\(\d[\d.,]*\)|\d[\d.,]*-"  # an accountant's negative number
    r"|[-+]?\d[\d.,]*( ?[$€£¥₹]| [^\W\d][\w/]{0,3}| ?°[cf]?)"  # 5 kg
    r"|[-+]?\d+[.,]\d+[^\W\d]{1,3}"  # 5.5kg
)
# "(1.5)" is not a list, because an accountant means -1.5 by it.
_LIST = re.compile(r"(array\(|tensor\()?\[|\{[^:]*\}$|\(.*,.*[ ,].*\)$|\(.*,\)$", re.DOTALL)
_LIST_WRAPPING = re.compile(r"\b(np\.\w+|array|tensor)\(|dtype=[\w.]+")

_CLOCK = re.compile(
    r"(?:^|[ T_]|, |(?<=/\d{4}):)"  # a web server's log has a colon after the year
    r"(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?([AP]M)? ?(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/-])(\d{1,2})\2(\d{4}|\d\d)")
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y"),
)
_MAY_BE_DATE = re.compile(r"(?=.*\d\d)(\w{3}, )?\w{1,9}[-/. ]\w{1,9}(, |[-/. ])\d{1,4}")


class AmbiguousCell(ValueError):
    """Raised for a table cell that can be read in two ways, such as the number 12.400 or the date 01/02/2024."""


def column_key(name: object) -> str:
    """Returns a column's name in lower case, with an underscore for each run of spaces, dots and hyphens."""
    return re.sub(r"[\s.-]+", "_", unicodedata.normalize("NFKC", str(name)).strip("\ufeff \t\r\n").lower())


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")


def _tidy(text: str) -> str:
    return _normalized(text).lower()


def is_gap(text: str) -> bool:
    """Checks whether a table cell stands for a missing number or time."""
    return text.strip().lower() in _LOWER_CASE_GAP_WORDS


def is_flag(text: str) -> bool:
    """Checks whether a cell is a word for true or false."""
    return text.strip().lower() in _FLAG_WORDS


def is_number(text: str) -> bool:
    """Checks whether a cell is one number in digits, with no unit and no thousands separator."""
    return bool(_PLAIN_NUMBER.fullmatch(_tidy(text)))


def split_currency(text: str) -> tuple[str, str]:
    """Splits an amount of money into its currency sign and its number: "($5)" gives ("$", "-5").

    Any other text is returned as it is, with "" for the sign.
    """
    cell = _normalized(text)
    if sign := _CURRENCY_SIGN.search(cell):
        before, after = cell[: sign.start()], cell[sign.end() :]
        number = (before + after).strip()
        if number == "-":  # an accountant's zero
            return sign[0], "0"
        is_outside = not before.strip("-+( ") or not after.strip(") ")
        if is_outside and (amount := _AMOUNT.fullmatch(number)):
            return sign[0], "-" * bool(amount["minus"]) + amount["digits"].strip()
    return "", text


def is_gap_or_zero(text: str) -> bool:
    """Checks whether a cell is missing or a plain 0, which means the same in every currency and unit."""
    return is_gap(text) or not text.strip("0., ")


def without_currency(text: str, currency: str) -> str:
    """Returns the number in a cell such as "$5". Raises ValueError unless its currency sign is `currency`."""
    sign, number = split_currency(text)
    if sign != currency and not is_gap_or_zero(text):
        raise ValueError(f"expected an amount in {currency}, but got {text!r:.80}; write all in one currency")
    return number


def resembles_numbers(text: str) -> bool:
    """Checks whether a cell is a number with a unit or a currency, or a list that was shortened with "..."."""
    text = _tidy(text)
    return bool(_DECORATED_NUMBER.fullmatch(text) or (_LIST.match(text) and "..." in text))


def decimal_mark_of(text: str) -> str | None:
    """Returns the decimal mark ("." or ",") that a written number implies, or None if the text does not show it."""
    text = _tidy(split_currency(text)[1]).removesuffix("%").strip()
    if re.fullmatch(AMBIGUOUS_NUMBER, text):
        return None
    if plain := _PLAIN_NUMBER.fullmatch(text):
        return plain["mark"] or plain["first"]
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        return grouped["mark"] or {".": ",", ",": "."}.get(grouped["group"])
    return None


def read_number(text: str, decimal_mark: str | None) -> float:
    """Parses a cell as a number: NaN if missing, 1 for true, and 0.25 for 25%. Raises ValueError for other text."""
    word = _tidy(text)
    if word in _LOWER_CASE_GAP_WORDS:
        return math.nan
    if word in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    divisor = 100 if word.endswith("%") else 1
    word = word.removesuffix("%").strip()
    if re.fullmatch(AMBIGUOUS_NUMBER, word):
        small, large = word.replace(",", "."), re.sub("[.,]", "", word)
        if decimal_mark is None:
            raise AmbiguousCell(
                f"{word} could be {float(small):g} or {large}. Say which mark is the decimal one, with "
                "data.decimal=point or data.decimal=comma"
            )
        return float(small if decimal_mark in word else large) / divisor
    if _PLAIN_NUMBER.fullmatch(word):
        return float(word.replace(",", ".")) / divisor
    if grouped := _GROUPED_NUMBER.fullmatch(word):
        return float(word.replace(grouped["group"], "").replace(",", ".")) / divisor
    raise ValueError(f"expected a plain number, but got {text!r:.80}; write the number alone, or leave the cell empty")


def read_numbers(text: str, decimal_mark: str | None) -> list[float]:
    """Parses a cell that holds a number or a Python, NumPy, JSON or PostgreSQL list. A missing value gives []."""
    if not _LIST.match(text.strip()):
        number = read_number(text, decimal_mark)
        return [] if math.isnan(number) else [number]
    words = re.findall(r"[^][(){},;\s]+", _LIST_WRAPPING.sub("", text))
    try:
        return list(map(float, words))
    except ValueError:
        if "..." in words:
            raise ValueError("the list was shortened with '...' when it was saved; save the table as Parquet") from None
        return [read_number(word, ".") for word in words]


def read_time(text: str, day_first: bool | None) -> float:
    """Parses a date or a time as whole seconds since 1970, or NaN if it is missing. Raises ValueError for other text.

    A time with no zone is taken as UTC. `day_first` says how to read a date such as 01/02/2024.
    """
    if is_gap(text):
        return math.nan
    day = text.strip()
    seconds = 0
    if clock := _CLOCK.search(day):
        hour, minute, second, half, sign, zone_hours, zone_minutes = clock.groups()
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
        zone = (3600 * int(zone_hours) + 60 * int(zone_minutes or 0)) * (-1 if sign == "-" else 1) if sign else 0
        if hours <= 24 and int(minute) < 60:
            day = day[: clock.start()]
            seconds = 3600 * hours + 60 * int(minute) + int(second or 0) - zone
    days = _days_since_1970(day, day_first) if day else 0
    if days is None:
        raise ValueError(f"expected a date or a time, but got {text!r:.80}; write it as 2024-12-31 23:59:00")
    return float(days * DAY_SECONDS + seconds)


@lru_cache(4096)
def _days_since_1970(text: str, day_first: bool | None) -> int | None:
    if not _MAY_BE_DATE.fullmatch(text):
        return None
    formats: tuple[str, ...] = _DATE_FORMATS
    if found := _DAY_AND_MONTH.fullmatch(text):
        orders = {True: ["%d/%m/"], False: ["%m/%d/"], None: ["%d/%m/", "%m/%d/"]}[day_first]
        formats = tuple((order + ("%Y" if len(found[4]) == 4 else "%y")).replace("/", found[2]) for order in orders)
    elif re.fullmatch(r"\d\d\.\d\d\.\d\d", text):  # with fewer digits, it is likelier to be a version
        formats = ("%d.%m.%y",)
    readings = set()
    for form in formats:
        with contextlib.suppress(ValueError):
            readings.add(datetime.strptime(text, form).date())
    if len(readings) > 1:
        raise AmbiguousCell(
            f"{text} could be {min(readings)} or {max(readings)}. Write it in that form, or give a table's order with "
            "data.date_order=month_first or data.date_order=day_first"
        )
    return (readings.pop() - date(1970, 1, 1)).days if readings else None


def day_first_of(text: str) -> bool | None:
    """Returns True for a date such as 31/01/2024, False for 01/31/2024, and None if the cell proves neither order."""
    found = _DAY_AND_MONTH.match(text.strip())
    if not found or (int(found[1]) > 12) == (int(found[3]) > 12):
        return None
    return int(found[1]) > 12


def refuse_other_date_order(text: str, day_first: bool) -> None:
    """Raises ValueError for a date that cannot have the given order. A date with points always has its day first."""
    own = True if re.match(r"\s*\d\d?\.\d\d?\.", text) else day_first_of(text)
    if own not in (None, day_first):
        raise ValueError(
            f"{text!r:.80} has its {'day' if own else 'month'} first, but data.date_order says otherwise; correct "
            "that, or write the dates as 2024-12-31"
        )


def read_label(value: object) -> str:
    """Returns a category or an action's name as text, in which 7, 7.0 and " 7" are the same."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value)).strip()
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text


def label_key(label: str) -> str:
    """Returns a key under which spellings of one category match. Case counts only in short codes, such as "m"."""
    key = " ".join(unicodedata.normalize("NFKC", label).replace("\0", "").split())
    return key.casefold().removesuffix(".") if len(key) > 2 else key

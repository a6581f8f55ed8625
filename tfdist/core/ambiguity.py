"""Finds the values in a config that can be read in two ways, and words the advice on how to write each reading."""

import re

WORDS_WITH_TWO_READINGS = {
    **dict.fromkeys(("yes", "y", "on", "true"), "true"),
    **dict.fromkeys(("no", "n", "off", "false"), "false"),
    **dict.fromkeys(("inf", "+inf", "infinity", "+infinity"), ".inf"),
    **dict.fromkeys(("-inf", "-infinity"), "-.inf"),
    "nan": ".nan",
}
"""Maps each word that may be meant as text or as a value, such as `yes` or `inf`, to that value's YAML 1.2 form."""

# Programs write no trailing zeros, and people seldom do. So 9.807 is a decimal, but 12.500 may be 12500.
_POINT_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d\d0")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}((,\d{3}){2,}|(\.\d{3})+\.000)")
_ONE_COMMA = re.compile(r"([+-]?\d+),(\d+)")
_LEADING_ZERO = re.compile(r"0\d{1,30}")


def point_advice(text: str) -> str | None:
    """Returns advice if the point in a number, as in 200.000, may mark either decimals or thousands."""
    if not _POINT_OR_THOUSANDS.fullmatch(text):
        return None
    return _advice(text, f"{float(text):g} if the point marks decimals, or {text.replace('.', '')} if thousands")


def argument_advice(text: str) -> str | None:
    """Returns advice if unquoted text may be meant as something else, such as a boolean or a number.

    This is for the arguments of the user's own code, whose types tfdist does not know.
    """
    if text == "None":
        other = "null for no value"
    elif text.lower() in WORDS_WITH_TWO_READINGS:
        other = f"{WORDS_WITH_TWO_READINGS[text.lower()]} for that value"
    elif _LEADING_ZERO.fullmatch(text):
        other = f"{int(text)} for the number"
    elif _THOUSANDS.fullmatch(text):
        other = f"{re.sub('[.,]', '', text)} for the number"
    elif match := _ONE_COMMA.fullmatch(text):
        other = f"{_as_one_number(match[1], match[2])} for the number"
    else:
        return None
    return _advice(text, f'{other}, or "{text}" in quotes for the text')


def comma_advice(left: str, right: str, may_be_thousands: bool) -> str | None:
    """Returns advice if two items of a list with only a comma between them, as in [1,024], may be one number.

    A leading zero after the comma always gets the advice. If `may_be_thousands` is true, any three digits there do.
    """
    text = f"{left},{right}"
    if _ONE_COMMA.fullmatch(text) and (_LEADING_ZERO.fullmatch(right) or (may_be_thousands and len(right) == 3)):
        return _advice(text, f"{left}, {int(right)} for two numbers, or {_as_one_number(left, right)} for one")
    return None


def split_number_advice(left: str, right: str) -> str | None:
    """Returns advice if a comma has split a number into a value and a key, as in {steps: 5,000}."""
    text = f"{left},{right}"
    if not _ONE_COMMA.fullmatch(text):
        return None
    return f"inside braces, the comma in {text} ends the value; write {_as_one_number(left, right)}"


def _as_one_number(left: str, right: str) -> str:
    decimal = f"{left}.{right.rstrip('0')}".rstrip(".")
    has_thousands = len(right) == 3 and left.lstrip("+-0")
    return f"{left}{right} (or {decimal})" if has_thousands else decimal


def _advice(text: str, readings: str) -> str:
    return f"{text} can be read in two ways; write {readings}"

"""Reading dates as people write them. Each becomes ISO text, which sorts as the dates do."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time

ORDERS = ("dmy", "mdy", "ymd")
ISO = re.compile(r"\d{4}-\d\d-\d\d(?!\d)")  # how an ISO date starts
# How every date starts. It rules out numbers and most words at little cost, here and in polars.
SHAPE = (
    r"^(\d{1,4}[-/. 年년] ?\d{1,2}[-/. 月월] ?\d|\d{1,4}[-/. ]*[^\W\d]{3}|\d{1,2}(st|nd|rd|th|er| de) "
    r"|([^\W\d]{3,9},? )?[^\W\d]{3,9}[-/., ]+\d|\d{1,2}[-/]\d{4}$)"
)

_MONTHS = (
    *("january januar", "february februar", "march märz mrz", "april", "may mai", "june juni", "july juli", "august"),
    *("september sept", "october oktober", "november", "december dezember"),
)
_MONTH = {
    spelling: str(number)
    for number, names in enumerate(_MONTHS, 1)
    for name in names.split()
    for spelling in (name, name[:3])
}
_TIME = (
    r"(?:(?:t|,? +|:)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|[+-]\d\d(?::?\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun),? )?"
_FORMS = [
    re.compile(_WEEKDAY + form + _TIME)
    for form in (
        r"(?P<a>\d{1,4})(?P<mark>[-/.]) ?(?P<b>\d{1,2})(?P=mark) ?(?P<c>\d{1,4})\.?",
        r"(?P<a>\d{1,4})(?:st|nd|rd|th)?[-/. ]*(?P<b>[^\W\d]{3,9})[-/., ]*(?P<c>\d{1,4})",
        r"(?P<b>[^\W\d]{3,9})[-/. ]+(?P<a>\d{1,2})(?:st|nd|rd|th)?[-/, ]+(?P<c>\d{2,4})",
        r"(?P<a>\d{1,2})(?P<mark> )(?P<b>\d{1,2}) (?P<c>\d{4})",
        r"(?P<a>\d{4})[年년] ?(?P<b>\d{1,2})[月월] ?(?P<c>\d{1,2})[日일]",
    )
]
# Dates that are not read: those without a day, and those with a month's name in another language.
_UNREAD = re.compile(
    rf"(0?[1-9]|1[0-2])[-/](19|20)\d\d|({'|'.join(_MONTH)})[-/., ]+(19|20)?\d\d"
    r"|([0-2]?\d|3[01])(er| de)?[-/. ]+[^\W\d]{3,10}( de)?[-/. ]+(19|20)\d\d"
)
_SHAPE = re.compile(SHAPE)


@dataclass(frozen=True)
class WrittenDate:
    """A date as it is written. `readings` has its ISO text in each order of day, month and year that gives a date."""

    readings: dict[str, str]
    style: str  # dates of one style in one column share their order
    short_year: bool = False


@dataclass
class Dates:
    """The different values of a column of dates."""

    iso: dict[str, str] = field(default_factory=dict)  # of those that are certain
    doubtful: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)  # no dates in the order that was given
    words: list[str] = field(default_factory=list)  # no dates at all

    def doubt(self) -> str:
        """Why the first doubtful value cannot be read."""
        written = parse(self.doubtful[0])
        if written and written.short_year:
            return f"{self.doubtful[0]!r} has a year of two digits"
        return f"{self.doubtful[0]!r} could have its day or its month first"


def read_dates(values: Iterable[str], order: str | None = None) -> Dates | None:
    """Read a column, unless fewer than half of its different values are dates."""
    distinct = dict.fromkeys(values)
    if 2 * sum(bool(_SHAPE.match(text)) for text in distinct) < len(distinct):
        return None
    dates = dates_among(distinct, order)
    unread = sum(bool(_UNREAD.fullmatch(word.lower())) for word in dates.words)
    mostly_dates = 2 * (len(dates.words) - unread) < len(distinct) or len(dates.iso) >= len(dates.words) > 0
    return dates if mostly_dates else None


def dates_among(values: Iterable[str], order: str | None = None) -> Dates:
    """Read those of a column's values that are dates, however few.

    A date such as 03/04/2019 takes the order that the others of its style show, or else `order`. A year of two digits
    always needs `order`.
    """
    distinct = dict.fromkeys(values)
    parsed = {text: written for text in filter(_SHAPE.match, distinct) if (written := parse(text))}
    dates = Dates(words=[text for text in distinct if text not in parsed])
    styles: dict[tuple[str, bool], dict[str, WrittenDate]] = defaultdict(dict)
    for text, written in parsed.items():
        styles[written.style, written.short_year][text] = written
    for (_, short_year), alike in styles.items():
        _settle(alike, short_year, order, dates)
    return dates


def _settle(alike: dict[str, WrittenDate], short_year: bool, order: str | None, dates: Dates) -> None:
    """Add the dates of one style to `dates`."""
    unclear = any(len(set(written.readings.values())) > 1 for written in alike.values())
    if order is not None and (short_year or order != "ymd"):
        fitting = {order}
    elif short_year:
        dates.doubtful += alike
        return
    else:
        fitting = set(ORDERS).intersection(*(written.readings for written in alike.values()))
    for text, written in alike.items():
        possible = {iso for each, iso in written.readings.items() if each in fitting or not fitting}
        if not possible:
            dates.misfits.append(text)
        elif len(possible) > 1 or (unclear and len(fitting) > 1):
            dates.doubtful.append(text)
        else:
            dates.iso[text] = possible.pop()
    dates.doubtful.sort(key=lambda text: text in alike and len(set(alike[text].readings.values())) == 1)


def parse(text: str) -> WrittenDate | None:
    """A date's possible readings, or None for any other text. A time zone is passed over: the day is as written."""
    match = next(filter(None, (form.fullmatch(text.lower()) for form in _FORMS)), None)
    if not match:
        return None
    first, middle, last = match["a"], _MONTH.get(match["b"], match["b"]), match["c"]
    if not middle.isdecimal():
        return None
    layouts = {"dmy": (last, middle, first), "mdy": (last, first, middle), "ymd": (first, middle, last)}
    style = match.groupdict().get("mark") or "named"
    if len(first) == 4:
        layouts, style = dict.fromkeys(ORDERS, layouts["ymd"]), "year first"
    elif style == "named":
        layouts["mdy"] = layouts["dmy"]
    short_year = 4 not in (len(first), len(last))
    readings = {}
    for order, (year, month, day) in layouts.items():
        if len(year) == (2 if short_year else 4) and len(day) <= 2 and len(month) <= 2:
            with suppress(ValueError):
                moment = datetime.combine(date(_year(year), int(month), int(day)), _time(match))
                if ISO.match(text) or 1800 <= moment.year < 2200:  # 8140-3-1 is a code
                    readings[order] = moment.isoformat(" ").removesuffix(" 00:00:00")
    return WrittenDate(readings, style, short_year) if readings else None


def _year(digits: str) -> int:
    """A year from its digits. Two digits mean the last such year up to this one."""
    if len(digits) == 4:
        return int(digits)
    now = date.today().year
    return now - (now - int(digits)) % 100


def _time(match: re.Match[str]) -> time:
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    if match["half"] and hour <= 12:
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    return time(hour, minute, second, int((match["fraction"] or "")[:6].ljust(6, "0")))

"""Reads columns as times. Each value gets what `headrace_dscl.times` gives it, or NULL for a refusal.

That reader takes one value at a time, so a column goes through shortcuts that agree with it:

1. Arrow casts a column that is all plain ISO 8601, and epoch numbers take arithmetic.
2. In any other column, patterns pick out the values that those two can take.
3. The rest lose their seconds. The reader is called once for each distinct text that remains,
   which in a log is once for each minute.
"""

from contextlib import suppress

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl import times
from headrace_dscl.durations import EPOCH_S, EPOCH_UNITS
from headrace_dscl.times import spellings
from headrace_dscl.times.errors import UnreadableTimeError
from headrace_dscl.times.numbers import COMPACT, by_arrival
from headrace_dscl.times.spellings import CHARS_MAX, DAY_US
from headrace_engine.rows import zones
from headrace_engine.rows.schema import HIDDEN, JSON, TIME, Column

FORMAT_1_UNTIL = HIDDEN + "format 1 until"
"""Among a pipeline's variables: `Engine.format_1_until_us`, if the store has been migrated."""
_FEW = 8
"""For this many values, the shortcuts cost more than they save."""
_WORTH_SIFTING = 200
"""Compiling `spellings.outline` takes as long as reading this many texts."""
_ISO_DATE = (
    r"(1[7-9]|2[01])\d\d-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)"
)
_ISO_CLOCK = r"[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?"
_ISO_ZONED = rf"^{_ISO_DATE}{_ISO_CLOCK}(Z|[+-][01]\d(:?[0-5]\d)?)$"
_ISO_BARE = rf"^{_ISO_DATE}({_ISO_CLOCK})?$"
"""These two match only what Arrow can cast to nanoseconds."""
_ISO_SHORTCUTS = (_ISO_ZONED, pa.timestamp("ns", "UTC")), (_ISO_BARE, pa.timestamp("ns"))
_INTEGER = r"^([1-9]\d{8,17}|[1-8]\d{18})$"
_FRACTIONAL = r"^[1-9]\d{8,14}\.\d{1,20}$"
_SECONDS = (
    r"^(?P<before>[^:]*[:Tt _-](?:[01]?\d|2[0-3]):[0-5]\d:)(?P<seconds>[0-5]\d)"
    r"(?:[.,](?P<fraction>\d+))?(?P<after>(?:[ Zz+\[\]-].*?)??)(?: m=[+-][\d.]+)?$"
)
"""Splits a text around its seconds, and drops the monotonic clock that Go adds."""


class TimeReader(Struct, frozen=True):
    """Reads columns of any type as times."""

    zone: str = ""
    dates: str = ""
    """These two are the attributes of a `<stream>`."""
    as_clock: bool = False
    """Whether to give the clock time that is written, and ignore its zone."""

    def read(self, values: Column) -> Column:
        """Return the times, with NULL for each value that is refused."""
        if values.type == JSON:
            values = scalar_texts(values)
        kind = values.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            found = self._from_temporal(values)
        elif len(values) <= _FEW and kind in (pa.string(), pa.int64(), pa.float64()):
            found = self._each(values)
        elif kind in (pa.int64(), pa.float64()):
            found = self._from_numbers(values)
        elif pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_interval(kind):
            found = pa.nulls(len(values), pa.int64())
        else:
            found = self._from_texts(values.cast(pa.string()))
        return found.cast(TIME)

    def read_one(self, value: object) -> int:
        """Return the time of one value, or raise `UnreadableTimeError`."""
        read = times.read_clock if self.as_clock else times.read_time
        return read(value, self.zone, self.dates)

    def cast_iso(self, texts: Column) -> Column | None:
        """Have Arrow cast a column that is all one form of ISO 8601. Return None for any other."""
        sample = texts.drop_null()[:_FEW]  # A cast is slow for each value that fails.
        if not len(sample):
            return None
        for unit, zone in ("us", "UTC"), ("us", None), ("ns", "UTC"), ("ns", None):
            arrow = pa.timestamp(unit, zone)
            try:
                sample.cast(arrow)
            except pa.ArrowInvalid:
                continue
            if self.as_clock and zone and not pc.all(pc.ends_with(texts, "Z")).as_py():
                return None
            if unit == "ns" and not _are_between(texts, "1700", "2200"):  # Or they overflow.
                return None
            with suppress(pa.ArrowInvalid):
                found = _microseconds(texts.cast(arrow))
                if _are_between(found, times.FIRST_US + DAY_US, times.LAST_US):
                    return (found if zone else self.of_clocks(found)).cast(TIME)
            return None
        return None

    def refusal(self, value: object) -> str:
        """Return why a value is refused, or nothing if it is not."""
        try:
            self.read_one(value)
        except UnreadableTimeError as error:
            return str(error)
        return ""

    def of_clocks(self, clocks_us: Column) -> Column:
        """Return the result for clock times that name no zone."""
        if self.as_clock or not self.zone:
            return clocks_us
        return _in_range(zones.from_clock(clocks_us, self.zone))

    def of_times(self, times_us: Column) -> Column:
        """Return the result for times that show no clock."""
        return zones.to_clock(times_us, self.zone) if self.as_clock and self.zone else times_us

    def _each(self, values: Column) -> Column:
        """Call the reader for each value."""
        found: list[int | None] = []
        for value in values.to_pylist():
            try:
                found.append(self.read_one(value))
            except UnreadableTimeError:
                found.append(None)
        return pa.array(found, pa.int64())

    def _each_distinct(self, values: Column) -> Column:
        distinct = values.unique()
        return self._each(distinct).take(pc.index_in(values, distinct))

    def _from_temporal(self, values: Column) -> Column:
        zone = getattr(values.type, "tz", None)
        found = _microseconds(values)
        return self.of_times(found) if zone else self.of_clocks(found)

    def _from_numbers(self, numbers: Column) -> Column:
        low, high = (bound.as_py() for bound in pc.min_max(numbers).values())
        found = pa.nulls(len(numbers), pa.int64())
        if low is None:
            return found
        for per_second in EPOCH_UNITS.values():
            first, last = (seconds * per_second for seconds in EPOCH_S)
            if low <= last and high >= first:
                fitting = numbers
                if low < first or high > last or numbers.type == pa.float64():
                    fitting = pc.if_else(is_between(numbers, first, last), numbers, None)
                found = pc.coalesce(from_epoch(fitting, per_second), found)
        found = self.of_times(found)
        for compact in COMPACT.values():
            if low < compact.stop and high >= compact.start:
                found = pc.if_else(is_between(numbers, compact.start, compact.stop), None, found)
        if found.null_count == numbers.null_count:
            return found
        return pc.coalesce(found, self._each_distinct(_unread(numbers, found)))

    def _from_texts(self, texts: Column) -> Column:
        found = self.cast_iso(texts)
        if found is not None:
            return found
        found = pa.nulls(len(texts), pa.int64())
        for pattern, arrow in *_ISO_SHORTCUTS, (_INTEGER, pa.int64()), (_FRACTIONAL, pa.float64()):
            if self.as_clock and pattern == _ISO_ZONED:
                continue
            found, texts = self._cast_matching(texts, pattern, arrow, found)
            if texts.null_count == len(texts):
                return found
        return pc.coalesce(found, self._by_minute(texts))

    def _cast_matching(
        self, texts: Column, pattern: str, arrow: pa.DataType, found: Column
    ) -> tuple[Column, Column]:
        """Read the texts that match as a type. Return `found` with their times, and the other texts."""
        fits = pc.match_substring_regex(texts, pattern)
        if not pc.any(fits).as_py():
            return found, texts
        typed = pc.if_else(fits, texts, None).cast(arrow)
        return pc.coalesce(found, self.read(typed).cast(pa.int64())), pc.if_else(fits, None, texts)

    def _by_minute(self, texts: Column) -> Column:
        is_short = pc.less_equal(pc.binary_length(texts), CHARS_MAX)
        parts = pc.extract_regex(pc.if_else(is_short, texts, None), _SECONDS)
        before, seconds, fraction, after = (pc.struct_field(parts, index) for index in range(4))
        minutes = pc.binary_join_element_wise(before, after, "00")
        micros = pc.binary_slice(pc.ascii_rpad(fraction, 6, "0").cast(pa.binary()), 0, 6)
        past_us = pc.add(pc.multiply(seconds.cast(pa.int64()), 10**6), micros.cast(pa.int64()))
        return pc.add(self._each_distinct(pc.coalesce(minutes, texts)), pc.fill_null(past_us, 0))


class _EvidentReader(TimeReader, frozen=True):
    """Reads text like `TimeReader`, but refuses what is not `evident`."""

    def read_one(self, value: object) -> int:
        found = times.evident_time(value) if isinstance(value, str) else None
        if found is None:
            raise UnreadableTimeError("it may be something other than a time")
        return found

    def _from_texts(self, texts: Column) -> Column:
        found = pa.nulls(len(texts), pa.int64())
        for pattern, arrow in _ISO_SHORTCUTS:
            found, texts = self._cast_matching(texts, pattern, arrow, found)
            if texts.null_count == len(texts):
                return found
        if len(texts) - texts.null_count > _WORTH_SIFTING:
            texts = pc.if_else(pc.match_substring_regex(texts, spellings.outline()), texts, None)
        return pc.coalesce(found, self._by_minute(texts))


def evident_times(texts: Column) -> Column:
    """Return the time of each text that can be nothing else, and NULL for all others."""
    return _EvidentReader().read(texts.cast(pa.string()))


def times_by_arrival(refused: Column, arrivals_us: Column, format_1_until_us: int | None) -> Column:
    """Return the time of each refused value that `by_arrival` settles, and NULL for all others."""
    values = scalar_texts(refused) if refused.type == JSON else refused
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())
    rows = zip(values.to_pylist(), arrivals_us.to_pylist(), strict=True)
    found = [by_arrival(value, arrived_us, format_1_until_us) for value, arrived_us in rows]
    return pa.array(found, pa.int64()).cast(TIME)


def as_dates(clocks: Column) -> Column:
    """Return the date of each clock time."""
    return clocks.cast(pa.timestamp("us")).cast(pa.date32())


def from_epoch(numbers: Column, per_second: int) -> Column:
    """Convert counts of a unit to microseconds. Integers stay exact. None may overflow."""
    whole = numbers if numbers.type == pa.int64() else pc.floor(numbers).cast(pa.int64())
    if per_second > 10**6:
        return _microseconds(whole.cast(pa.timestamp("ns")))
    scale = 10**6 // per_second
    found = pc.multiply(whole, scale)
    if whole is numbers:
        return found
    fraction = pc.round(pc.multiply(pc.subtract(numbers, pc.floor(numbers)), scale))
    return pc.add(found, fraction.cast(pa.int64()))


def is_between(numbers: Column, low: int, high: int) -> Column:
    convert = float if numbers.type == pa.float64() else int
    return pc.and_(pc.greater_equal(numbers, convert(low)), pc.less_equal(numbers, convert(high)))


def scalar_texts(values: Column) -> Column:
    """Return JSON values as text, without the quotes of a string."""
    texts = values.cast(pa.string())
    texts = pc.if_else(pc.equal(texts, "null"), None, texts)
    if pc.any(pc.match_substring(texts, "\\")).as_py():
        decoded = (text and msgspec.json.decode(text) for text in texts.to_pylist())
        strings = pa.array([each if type(each) is str else None for each in decoded], pa.string())
        return pc.coalesce(strings, texts)
    return pc.ascii_trim(texts, '"')


def _microseconds(values: Column) -> Column:
    """Convert timestamps or dates to microseconds, rounding down."""
    if getattr(values.type, "unit", "") != "ns":
        return values.cast(pa.timestamp("us", getattr(values.type, "tz", None))).cast(pa.int64())
    nanos = values.cast(pa.int64())
    micros = pc.divide(nanos, 1000)
    return pc.subtract(micros, pc.greater(pc.multiply(micros, 1000), nanos).cast(pa.int64()))


def _are_between[T: (int, str)](values: Column, low: T, high: T) -> bool:
    least, greatest = (bound.as_py() for bound in pc.min_max(values).values())
    return bool(low <= least and greatest <= high)


def _in_range(times_us: Column) -> Column:
    return pc.if_else(is_between(times_us, times.FIRST_US, times.LAST_US), times_us, None)


def _unread(values: Column, found: Column) -> Column:
    return pc.if_else(pc.is_null(found), values, None)

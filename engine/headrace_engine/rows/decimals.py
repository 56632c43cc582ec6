"""Converts columns to exact decimals, and decimals to text."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.decimals import PLACES, WHOLE_DIGITS, fitted
from headrace_engine.rows.schema import DECIMAL, Column

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?$"
_SURE_TO_FIT = (
    rf"^[+-]?(\d{{1,{WHOLE_DIGITS}}}(\.\d{{0,{PLACES}}})?|\d{{1,9}}(\.\d{{1,9}})?[eE][+-]?0?\d)$"
)


def decimals_of(texts: Column) -> Column:
    """Read numbers as they are written, such as `0.10` or `1e3`, into a column of type `DECIMAL`.

    A text that is no number, or that has too many digits before or after the point, gives NULL.
    """
    is_sure = pc.match_substring_regex(texts, _SURE_TO_FIT)
    if pc.all(is_sure, min_count=0).as_py():
        return texts.cast(DECIMAL)
    # Arrow refuses a whole column for one misfit, so the few doubtful texts are read one by one.
    is_doubtful = pc.and_not(pc.match_substring_regex(texts, _NUMBER), is_sure)
    doubtful = pc.unique(texts.filter(is_doubtful))
    read = pa.array([fitted(Decimal(text)) for text in doubtful.to_pylist()], DECIMAL)
    sure = pc.if_else(is_sure, texts, None).cast(DECIMAL)
    return pc.coalesce(sure, read.take(pc.index_in(texts, doubtful)))


def texts_of(decimals: Column) -> Column:
    """Write decimals of any scale in plain digits, without zeros at the end of the fraction."""
    texts = decimals.cast(pa.string())
    # Arrow writes zero, and what is less than a millionth, with an exponent.
    tiny = pc.unique(texts.filter(pc.match_substring(texts, "E")))
    if len(tiny):
        plain = pa.array([format(Decimal(text), "f") for text in tiny.to_pylist()])
        texts = pc.coalesce(plain.take(pc.index_in(texts, tiny)), texts)
    if decimals.type.scale <= 0:
        return texts
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")

"""The types that responses of several topics share."""

from typing import Annotated, Any

from msgspec import Meta

Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
Row = dict[str, Any]

"""The responses about silences. A single silence is defined beside the code that lists it."""

from typing import Annotated, TypedDict

from msgspec import Meta

from headrace_services.alerting.muting import ListedSilence


class NewSilence(ListedSilence):
    """A silence that has just been made. `from` and `until` are the time that it covers now or next."""

    alerts: Annotated[int, Meta(description="How many firing alerts it matches.")]


class SilenceList(TypedDict):
    """The silences that have yet to end."""

    silences: list[ListedSilence]

"""An online auction's events, after the description of the NEXMark benchmark: `generate.py OUT EVENTS`.

Of each 50 events one is a person, three are auctions and 46 are bids. They come at 10,000 a second
of event time, up to 2 s out of order. Half the bids go to a hot auction, and most to a hot bidder.
"""

import json
import random
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

START = datetime(2026, 3, 1, tzinfo=UTC)
STATES = ("AZ", "CA", "ID", "OR", "WA", "WY")
CITIES = ("Phoenix", "Los Angeles", "Boise", "Portland", "Seattle", "Cheyenne")
CHANNELS = ("web", "ios", "android", "partner")


def events(count, rng):
    def words(size):
        return rng.randbytes(size // 2).hex()

    def recent(newest, span, hot_share):
        return (
            newest // 100 * 100
            if rng.random() < hot_share
            else max(newest - rng.randrange(span), 0)
        )

    def price():
        return round(10 ** (rng.random() * 6) * 100)

    for number in range(count):
        moment = START + timedelta(milliseconds=max(number // 10 - rng.randrange(2000), 0))
        common = {"ts": moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")}
        person, place = divmod(number, 50)
        if place == 0:
            yield {"kind": "person", **common, "id": person, "name": words(12), "email": f"{words(10)}@example.com",
                   "card": words(16), "city": rng.choice(CITIES), "state": rng.choice(STATES), "extra": words(60)}  # fmt: skip
        elif place <= 3:
            yield {"kind": "auction", **common, "id": person * 3 + place - 1, "item": words(20), "description": words(100),
                   "reserve": price(), "seller": recent(person, 1000, 0.75), "category": rng.randrange(10, 15),
                   "extra": words(240)}  # fmt: skip
        else:
            yield {"kind": "bid", **common, "auction": recent(person * 3 + 2, 100, 0.5),
                   "bidder": recent(person, 1000, 0.75), "price": price(), "channel": rng.choice(CHANNELS)}  # fmt: skip


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w") as out:
        for event in events(int(sys.argv[2]), random.Random(1)):
            out.write(json.dumps(event, separators=(",", ":")) + "\n")

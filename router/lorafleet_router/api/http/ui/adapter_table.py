"""Chooses the rows of the status page's table. They are those of GET /v1/adapters, and need the same key."""

from itertools import chain, filterfalse

from lorafleet_router.api.http.ui.listing import Listing, matching
from lorafleet_router.engine import Engine
from lorafleet_router.request import Json

MAX_ROWS = 200


def adapter_table(engine: Engine, listing: Listing, name_filter: str) -> Json:
    """Failing adapters come first, then those that were used last, and then the rest by name."""
    used = engine.used_adapters(listed=listing.complete_names)
    used_names = dict.fromkeys([*used.broken, *used.failed, *used.others])  # an ordered set
    unused_names = filterfalse(used_names.__contains__, listing.names)
    found = list(matching(chain(used_names, unused_names), name_filter))
    names = found[:MAX_ROWS]
    whole_name = name_filter.strip()
    if whole_name in found[MAX_ROWS:]:  # a name that is a part of many others could not be found otherwise
        names[-1] = whole_name
    rows = [row | {"latest_failure": used.failed.get(row["name"])} for row in engine.describe_adapters(names)]
    return {
        "adapters": rows,
        "more_adapters": len(found) - len(names),
        "failing_adapters": len(used.broken) + len(used.failed),
        "listing_trouble": listing.trouble,
    }

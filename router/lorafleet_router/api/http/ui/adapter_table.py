"""Chooses the rows of the status page's table. They are those of GET /v1/adapters, and need the same key."""

from lorafleet_router.api.http.ui.listing import Listing, matching
from lorafleet_router.engine import Engine
from lorafleet_router.request import Json

MAX_ROWS = 200


def adapter_table(engine: Engine, listing: Listing, name_filter: str) -> Json:
    """Failing adapters come first, then those that were used last, and then the rest by name."""
    used = engine.used_adapters(listed=None if listing.trouble else listing.names)
    used_names = matching([*used.broken, *used.failed, *used.others], name_filter)
    listed_names = listing.matching(name_filter)
    names = list(dict.fromkeys([*used_names[:MAX_ROWS], *listed_names[:MAX_ROWS]]))[:MAX_ROWS]
    whole_name = name_filter.strip()
    if whole_name in listing.names and whole_name not in names:  # it is a part of so many others that they hide it
        names[-1] = whole_name
    found = len(listed_names) + len(set(used_names) - listing.names)
    rows = [row | {"latest_failure": used.failed.get(row["name"])} for row in engine.describe_adapters(names)]
    return {
        "adapters": rows,
        "more_adapters": found - len(names),
        "failing_adapters": len(used.broken) + len(used.failed),
        "listing_trouble": listing.trouble,
    }

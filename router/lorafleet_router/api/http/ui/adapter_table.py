"""Chooses the rows of the status page's table. They are those of GET /v1/adapters, and need the same key."""

from lorafleet_router.api.http.ui.listing import Listing, matching
from lorafleet_router.engine import Engine
from lorafleet_router.request import Json

MAX_ROWS = 200


def adapter_table(engine: Engine, listing: Listing, name_filter: str) -> Json:
    """Failing adapters come first, then those that were used last, and then the rest by name."""
    used = engine.used_adapters(listed=listing.complete_names)
    already = {*used.failing, *used.others}
    unused = [name for name in listing.names if name not in already]
    found = list(matching([*used.failing, *used.others, *unused], name_filter))
    names = found[:MAX_ROWS]
    whole_name = name_filter.strip()
    if whole_name in found[MAX_ROWS:]:  # no longer filter could find it
        names[-1] = whole_name
    failing = set(used.failing)
    return {
        "adapters": [row | {"failing": row["name"] in failing} for row in engine.describe_adapters(names)],
        "more_adapters": len(found) - len(names),
        "failing_adapters": len(failing),
        "listing_trouble": listing.trouble,
    }

"""Plants faults in a real server's processes. Python imports this module at its start, if it is on the path."""

import sys

from router_faults import plant_in_router
from shard_faults import plant_in_loader, plant_in_shard

if "serve" in sys.orig_argv:
    plant_in_router()
elif "loader" in sys.orig_argv:
    plant_in_loader()
elif "shard" in sys.orig_argv:
    plant_in_shard()

"""One module for each command: `add_parser` declares its flags, and `run` starts its work.

Every `--help` imports all of these modules, so each `run` imports the code that does the work only when it is called.
"""

from lorafleet.cli.commands import adapters, batch, bench, check, demo, plan, serve, shard

COMMANDS = (serve, shard, plan, check, demo, adapters, batch, bench)  # in the order of `--help`

"""Runs the scheduler's steps on a group of shards, and keeps that group alive.

executor.py      what the layers above call: typed calls that outlast a restart
step_loop.py     drives the scheduler, and hands each request its tokens
supervisor.py    starts the group, watches it and restarts it
warmup.py        has a new group allocate its memory, by the plan of budget.py
nodes.py         starts the processes (processes.py) on each machine
group.py         all shards as if they were one; step_stream.py and loaders.py do its steps and its adapters
shard_client.py  the calls to one shard
"""

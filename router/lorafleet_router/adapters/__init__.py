"""From the name that a client gives to a packed adapter on disk, and all that is known of each adapter.

registry.py    the state: names, versions, where each lies, pins. The other modules keep none of it
traffic.py     each name's requests and errors, and the reports of them
service.py     what the engine calls: use an adapter for a tenant; list, name, unload and pin adapters
names.py       the forms of a name: name@digest, a path, a blend
resolver.py    has the loaders read an adapter's files, again when they change, and records the result
listing.py     the names that the sources hold
disk_cache.py  decides which packed files stay on disk
"""

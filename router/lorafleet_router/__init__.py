"""The router: takes requests, owns every queue and allocator, and decides each step. It never imports torch.

A request passes through api/, engine/, admission/ (which asks adapters/), executor/ and scheduler/, and its tokens come
back through engine/ and text/. Nothing in this package is a public interface.
"""


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("lorafleet")
    except metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return "unknown"

"""The router: owns every queue and ledger, and decides each step. It never imports torch. Private."""


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("lorafleet")
    except metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return "unknown"

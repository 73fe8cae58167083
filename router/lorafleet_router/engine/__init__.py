"""All that a front end knows of the server: give the `Engine` a `Request`, and read `Event`s."""

from lorafleet_router.engine.core import Launcher
from lorafleet_router.engine.engine import Engine
from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.engine.stats import EngineInfo, EngineStats

__all__ = ["Engine", "EngineInfo", "EngineStats", "Launcher", "OutputProcessor"]

"""When a stage's probe makes the server unhealthy or dead."""

import asyncio

from lorafleet_router.engine import health
from lorafleet_router.engine.health import HealthMonitor, Stage


def test_a_failing_stage_counts_only_while_the_shards_are_up_and_recovers(monkeypatch):
    monkeypatch.setattr(health, "TICK_SECONDS", 0.001)
    monkeypatch.setattr(health, "STUCK_SECONDS", 0.003)
    monkeypatch.setattr(health, "DEAD_SECONDS", 0.009)
    state = {"down": True, "broken": True}
    seen = []  # the two reasons, at each probe

    async def probe():
        seen.append((monitor.unhealthy_reason, monitor.dead_reason))
        if state["broken"]:
            raise OSError("no process")

    async def reasons_over(probes, **changes):
        state.update(changes)
        seen.clear()
        while len(seen) < probes:
            await asyncio.sleep(0.001)
        return list(dict.fromkeys(seen))

    async def main():
        running = asyncio.create_task(monitor.run())
        reason = "it is stuck: no process"
        assert await reasons_over(20) == [(None, None)]
        assert await reasons_over(20, down=False) == [(None, None), (reason, None), (reason, reason)]
        assert (await reasons_over(3, broken=False))[-1] == (None, None)
        running.cancel()

    monitor = HealthMonitor([Stage(trouble="it is stuck", probe=probe)], shards_are_down=lambda: state["down"])
    asyncio.run(main())

"""How the bytes in flight are shared among bodies and tenants."""

import asyncio

import pytest

from lorafleet_router.admission.body_budget import MIN_WAITERS, BodyBudget, Reservation
from lorafleet_router.errors import RequestError


async def ask(budget, tenant, size, count=1, timeout=60):
    """Starts `count` bodies. Returns each one's reservation, with the task that waits for it."""
    reservations = [Reservation(tenant) for _ in range(count)]
    tasks = {one: asyncio.create_task(budget.reserve(one, size, timeout)) for one in reservations}
    await asyncio.sleep(0)
    return tasks


def granted(bodies):
    return [reservation for reservation in bodies if reservation.size]


def test_large_bodies_wait_their_turn_while_smaller_ones_pass():
    async def run():
        budget = BodyBudget(128, several_tenants=False)
        large = await ask(budget, "", 16, count=40)
        assert (len(granted(large)), budget.waiting_bodies) == (7, 33)
        [small] = granted(await ask(budget, "", 2))
        budget.shrink(small, 0)
        for reservation, task in large.items():
            await task
            assert budget.reserved_bytes <= 128
            budget.shrink(reservation, 0)
        assert (budget.reserved_bytes, budget.waiting_bodies) == (0, 0)

    asyncio.run(run())


def test_a_tenant_cannot_take_the_whole_budget_and_freed_room_goes_to_who_has_least():
    async def run():
        budget = BodyBudget(128, several_tenants=True)
        greedy = await ask(budget, "greedy", 16, count=30)
        assert len(granted(greedy)) == 6
        assert granted(await ask(budget, "second", 16))
        third = await ask(budget, "third", 16)
        assert not granted(third)
        budget.shrink(granted(greedy)[0], 0)
        assert granted(third)

    asyncio.run(run())


def test_the_waiting_is_bounded_and_those_who_leave_hold_nothing():
    async def run():
        budget = BodyBudget(10, several_tenants=False)
        [alone] = granted(await ask(budget, "", 16))  # larger than the whole budget
        [impatient] = (await ask(budget, "", 16, timeout=0)).values()
        with pytest.raises(RequestError, match="--max-bytes-in-flight"):
            await impatient
        *waiting, one_too_many = (await ask(budget, "", 16, count=MIN_WAITERS + 1)).values()
        assert one_too_many.exception().status == 429
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        budget.shrink(alone, 0)
        assert (budget.reserved_bytes, budget.waiting_bodies) == (0, 0)

    asyncio.run(run())

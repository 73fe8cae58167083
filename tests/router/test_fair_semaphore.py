"""The order in which tenants and models get the slots of a queue."""

import asyncio

from lorafleet_router.fair_semaphore import FairSemaphore


def test_tenants_take_turns_and_so_do_the_models_of_one():
    async def main():
        semaphore = FairSemaphore(1)
        order = []

        async def work(tenant, model):
            async with semaphore.slot(tenant, model):
                order.append(tenant + model)
                await asyncio.sleep(0)

        await asyncio.gather(*[work("a", "x") for _ in range(4)], work("a", "y"), work("b", "x"))
        return order

    assert asyncio.run(main()) == ["ax", "ax", "bx", "ay", "ax", "ax"]


def test_a_waiter_that_leaves_loses_no_slot_even_if_it_was_just_given_one():
    async def main():
        semaphore = FairSemaphore(1)
        await semaphore.acquire("a")
        early, late, stays = [asyncio.create_task(semaphore.acquire(tenant)) for tenant in "bcd"]
        await asyncio.sleep(0)
        early.cancel()
        await asyncio.wait([early])
        semaphore.release()
        late.cancel()
        await asyncio.wait_for(stays, timeout=10)
        extra = asyncio.create_task(semaphore.acquire("e"))
        await asyncio.sleep(0)
        return late.cancelled(), extra.done()

    assert asyncio.run(main()) == (True, False)

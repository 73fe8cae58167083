"""How the places for open requests are shared among tenants."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafleet_router.admission.concurrency import ConcurrencyLimiter
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Tenant

GREEDY = Tenant("greedy")
MODEST = Tenant("modest")


def fill(limiter, tenant, held):
    """Opens requests until one is refused. Returns how many it opened, and the refusal."""
    for opened in range(10_000):
        try:
            held.enter_context(limiter.count(tenant, 1))
        except RequestError as error:
            return opened, error
    raise AssertionError("nothing was refused")


def test_one_request_as_large_as_the_server_is_served_and_leaves_room_for_another_tenant():
    limiter = ConcurrencyLimiter(8192, 10_000, several_tenants=True)
    with contextlib.ExitStack() as held:
        held.enter_context(limiter.count(GREEDY, 64 * 128))
        assert fill(limiter, GREEDY, held)[0] == 0
        assert fill(limiter, MODEST, held)[0] == 1536


@pytest.mark.parametrize(
    ("requests", "files", "named"), [(400, 9999, "--max-concurrent-requests"), (9999, 400, "open-file limit")]
)
def test_many_small_requests_leave_room_for_other_tenants_unless_there_are_none(requests, files, named):
    with contextlib.ExitStack() as held:
        limiter = ConcurrencyLimiter(requests, files, several_tenants=True)
        opened, refusal = fill(limiter, GREEDY, held)
        assert (opened, refusal.status) == (300, 429)
        assert named in refusal.message and "kept for other tenants" in refusal.message
        assert [fill(limiter, Tenant(name), held)[0] for name in "abcde"] == [75, 18, 5, 1, 1]
        assert fill(ConcurrencyLimiter(requests, files, several_tenants=False), GREEDY, held)[0] == 400


def test_a_request_takes_one_connection_however_many_choices_it_has():
    limiter = ConcurrencyLimiter(8192, 2, several_tenants=False)
    with limiter.count(GREEDY, 128), limiter.count(GREEDY, 128):
        assert limiter.open_requests == 256


@given(st.lists(st.tuples(st.sampled_from([GREEDY, MODEST]), st.integers(1, 8), st.integers(0, 9)), max_size=6))
def test_every_place_comes_back_however_many_choices_end(requests):
    limiter = ConcurrencyLimiter(8, 100, several_tenants=True)
    with contextlib.ExitStack() as held:
        for tenant, choices, ended in requests:
            with contextlib.suppress(RequestError):
                choice_ended = held.enter_context(limiter.count(tenant, choices))
                for _ in range(ended):
                    choice_ended()
    with contextlib.ExitStack() as held:
        assert limiter.open_requests == 0
        assert [fill(limiter, tenant, held)[0] for tenant in (GREEDY, MODEST)] == [6, 1]

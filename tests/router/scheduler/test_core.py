"""The scheduler's rules, one scenario each, against the fake shard of the simulation."""

from itertools import count

import pytest

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.core import LOOKAHEAD
from lorafleet_router.scheduler.policy import MAX_LEAD, MAX_STALLED_STEPS
from lorafleet_router.scheduler.sequence import BASE, Adapter
from tests.support.simulation import Simulation, make_sequence

A, B, C = (Adapter(name, 1) for name in "abc")


def steps_until_it_starts(simulation, number, traffic=lambda: None, limit=2000):
    before = simulation.steps
    while not simulation.tokens[number]:
        assert simulation.steps - before < limit, "it starves"
        traffic()
        simulation.tick()
    return simulation.steps - before


def test_a_second_step_goes_out_before_the_first_returns_and_a_third_does_not():
    simulation = Simulation()
    simulation.submit()
    first, second, third = (simulation.scheduler.next_step() for _ in range(3))
    assert (list(first.tokens), list(second.tokens), third) == ([1, 2, 3], [LAST_SAMPLED], None)


def test_decodes_go_on_beside_a_long_prompt():
    simulation = Simulation(prefill_tokens=8)
    short = simulation.submit(new=40)
    long = simulation.submit(prompt=range(64))
    steps_until_it_starts(simulation, long)
    assert len(simulation.tokens[short]) >= 8


def test_a_cold_adapter_starts_before_16_more_of_a_queue_of_200_finish():
    simulation = Simulation(rows=8, blocks=64)
    for _ in range(200):
        simulation.submit(A)
    while len(simulation.endings) < 20:
        simulation.tick()
    finished = len(simulation.endings)
    steps_until_it_starts(simulation, simulation.submit(B))
    assert len(simulation.endings) - finished < 16


def test_busy_adapters_share_tokens_evenly_whatever_their_request_size():
    simulation = Simulation(blocks=64)
    small = [simulation.submit(A, prompt=[1], new=4) for _ in range(1500)]
    large = [simulation.submit(B, prompt=[1], new=39) for _ in range(200)]
    for _ in range(2000):
        simulation.tick()
    served = [sum(len(tokens) + 1 for n in numbers if (tokens := simulation.tokens[n])) for numbers in (small, large)]
    assert abs(served[0] - served[1]) <= MAX_LEAD + 4 * 40 < sum(served) / 6


@pytest.mark.parametrize(("new", "bound"), [(10, 40), (400, MAX_STALLED_STEPS + 10)])
def test_endless_traffic_on_the_resident_adapters_does_not_starve_a_third(new, bound):
    simulation = Simulation(rows=6, blocks=700)

    def traffic():
        if len(simulation.scheduler.sequences) < 10:
            simulation.submit(A, new=new)
            simulation.submit(B, new=new)

    for _ in range(25):
        traffic()
        simulation.tick()
    assert steps_until_it_starts(simulation, simulation.submit(C), traffic) <= bound


@pytest.mark.parametrize("adapter", [A, B])
def test_endless_short_prompts_do_not_starve_a_long_one(adapter):
    simulation = Simulation()

    def traffic():
        while len(simulation.scheduler.sequences) < 8:
            simulation.submit(A, new=8)

    for _ in range(25):
        traffic()
        simulation.tick()
    assert steps_until_it_starts(simulation, simulation.submit(adapter, range(120)), traffic) <= 40


def test_a_stream_of_new_adapters_does_not_starve_a_busy_one():
    simulation = Simulation(rows=2)
    names = count()
    *_, last = [simulation.submit(A) for _ in range(4)]

    def traffic():
        while len(simulation.scheduler.sequences) < 12:
            simulation.submit(Adapter(str(next(names)), 1))

    assert steps_until_it_starts(simulation, last, traffic) <= 200


def test_others_run_while_an_adapter_loads_and_only_the_head_of_the_order_is_loaded():
    simulation = Simulation(pages=100, slots=100)
    for name in range(LOOKAHEAD - 1):
        simulation.submit(Adapter(str(name), 1))
    base = simulation.submit(BASE)
    for name in range(LOOKAHEAD, 60):
        simulation.submit(Adapter(str(name), 1))
    while base not in simulation.endings:
        simulation.send()
        assert simulation.shard.results
        simulation.finish_step()
    assert len(simulation.shard.loads) == LOOKAHEAD


@pytest.mark.parametrize("weight", [1, 3])
def test_a_tenant_gets_its_weight_and_gains_nothing_from_many_adapters(weight):
    simulation = Simulation(blocks=64, pages=20, slots=20)
    spread = [simulation.submit(Adapter(str(i % 10), 1), [1], 30, tenant="spread") for i in range(700)]
    single = [simulation.submit(A, [1], 30, tenant="single", weight=weight) for _ in range(700)]
    simulation.check_allocators = lambda: None  # slow with so many waiting
    for _ in range(4000):
        simulation.tick()
    served = [sum(len(simulation.tokens[number]) for number in numbers) for numbers in (spread, single)]
    assert abs(served[0] - served[1] / weight) <= MAX_LEAD + 4 * 31 < served[0] / 3


def test_a_pinned_adapter_gives_way_only_to_one_that_could_never_run_beside_it():
    simulation = Simulation()
    simulation.scheduler.pinned.add("a")
    for adapter, resident in ((A, "a"), (B, "ab"), (C, "ac"), (B, "ab"), (Adapter("d", 2), "d")):
        simulation.submit(adapter)
        simulation.drain()
        assert set(simulation.scheduler.pages.resident) == {BASE.digest, *resident}


def test_the_least_recently_used_adapter_is_evicted():
    simulation = Simulation()
    for adapter in (A, B, A, C):
        simulation.submit(adapter)
        simulation.drain()
    assert set(simulation.scheduler.pages.resident) == {BASE.digest, "a", "c"}


@pytest.mark.parametrize("poisonous", [{0}, {5}, {2, 3}])
@pytest.mark.parametrize("delay", [0, 1], ids=["in prefill", "in decode"])
def test_a_sequence_that_crashes_shards_fails_alone_after_a_bisection(poisonous, delay):
    simulation = Simulation(rows=8, prefill_tokens=64, slots=3, pages=3)
    simulation.poisonous = poisonous
    simulation.poison_delay = delay
    for i in range(12):
        simulation.submit([BASE, A, B][i % 3], new=20)
    simulation.drain()
    assert {number for number, ending in simulation.endings.items() if ending != "length"} == poisonous
    assert simulation.crashes <= 6 * len(poisonous)


def test_a_shard_lost_again_and_again_is_not_blamed_on_a_sequence_that_makes_progress():
    simulation = Simulation()
    number = simulation.submit(new=8)
    while number not in simulation.endings:
        simulation.send()
        simulation.lose_shard()
        simulation.tick()
        simulation.tick()
    assert simulation.endings[number] == "length"


def test_scores_that_a_lost_shard_began_are_made_anew_and_only_once():
    scheduler = Simulation(prefill_tokens=4).scheduler
    scores = pb.Scores()
    scheduler.submit(make_sequence(prompt=range(7), max_length=20, scores=scores))

    def run_step():
        step = scheduler.next_step()
        logprobs = {0: pb.Scores(logprobs=[token + 1 for token in step.tokens if token < 6])}
        scheduler.step_done(
            pb.StepResult(epoch=step.epoch, step=step.step, sequences=[0], tokens=[9], logprobs=[0], scores=logprobs)
        )
        return step

    run_step()
    scheduler.shards_lost("planted")
    assert [start.scores for _ in range(2) for start in run_step().starts] == [True]
    scheduler.shards_lost("planted")
    assert not run_step().starts[0].scores
    assert scores.logprobs == [1, 2, 3, 4, 5, 6]

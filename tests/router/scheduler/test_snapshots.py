"""What a model with recurrent layers finds in the prefix cache. The simulation's blocks have 4 tokens."""

from tests.support.simulation import Simulation

PROMPT = list(range(1, 23))


def cached_tokens(simulation, prompt, new=2):
    """Runs one request to its end, and returns what the prefix cache saved it."""
    before = simulation.scheduler.totals.cached_tokens
    simulation.submit(prompt=prompt, new=new)
    simulation.drain()
    return simulation.scheduler.totals.cached_tokens - before


def test_a_next_turn_reuses_the_state_although_the_end_of_the_first_prompt_was_rewritten():
    simulation = Simulation(snapshots=2)
    assert cached_tokens(simulation, PROMPT, new=60) == 0
    assert cached_tokens(simulation, PROMPT[:-4] + [7] * 20) == 16


def test_a_next_turn_that_repeats_the_answer_reuses_most_of_that_too():
    simulation = Simulation(snapshots=2)
    cached_tokens(simulation, PROMPT, new=50)
    assert cached_tokens(simulation, PROMPT + simulation.tokens[0] + [7] * 5) == 64


def test_a_shared_system_prompt_is_saved_by_its_second_request_for_the_third():
    simulation = Simulation(snapshots=4)
    assert [cached_tokens(simulation, PROMPT + [question] * 20) for question in (7, 8, 9)] == [0, 0, 20]


def test_the_snapshot_that_was_used_longest_ago_makes_way():
    simulation = Simulation(snapshots=2)
    assert [cached_tokens(simulation, [token] * 10) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 4, 0, 4, 0]


def test_a_cancelled_sequence_leaves_no_snapshot_of_a_step_that_had_not_returned():
    simulation = Simulation(snapshots=2)
    number = simulation.submit(prompt=PROMPT)
    simulation.send()
    simulation.cancel(number)
    simulation.drain()
    assert cached_tokens(simulation, PROMPT) == 0

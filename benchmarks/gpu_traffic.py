"""What real traffic has and the GPU's reference workload hides. These parts have no speed targets yet."""

from dataclasses import replace

from benchmarks.gpu_scale import load_adapters
from benchmarks.harness import show, show_ratio
from lorafleet_shard.config.sizes import BLOCK_TOKENS


def sampled(server, scale, names, rounds):
    """The cost of sampling. Random weights give nearly even probabilities, so `top_p` keeps most of the vocabulary."""
    workloads = {
        "greedy": scale.reference,
        "temperature 1": replace(scale.reference, temperature=1),
        "temperature 1 and top_p 0.9": replace(scale.reference, temperature=1, top_p=0.9),
    }
    rates = {what: [] for what in workloads}
    for _ in range(rounds):
        for what, workload in workloads.items():
            rates[what].append(server.run(workload, names).output_tokens_per_second)
    for what, own in rates.items():
        show(f"Output tokens/s, {len(names)} adapters, {what}", own)
        if what != "greedy":
            show_ratio("  as a ratio to greedy", own, rates["greedy"])


def long_row(server, scale, names, rounds):
    """How much one very long sequence slows the others.

    All rows decode in the same steps, so the long row's gaps are the others' gaps for as long as it is there.
    """
    without = []
    beside = []
    for _ in range(rounds):
        without.append(server.run(scale.streams, names).gap_ms.p50)
        _, long = server.run_together((scale.streams, names), (scale.long_row, names[:1]))
        beside.append(long.gap_ms.p50)
    show(f"Median gap between tokens in {scale.streams.requests} short streams, ms", without, digits=2)
    show(f"The same beside one row of {scale.long_row.prompt_tokens:,} tokens, ms", beside, digits=2)
    show_ratio("  as a ratio", beside, without)


def steady(server, scale, names):
    """Latency under Poisson arrivals, where many steps mix a prompt or two with the decoding rows."""
    run = server.run(scale.steady, names)
    show(f"Steady arrivals, {scale.steady.rate:g} a second: output tokens/s", [run.output_tokens_per_second])
    show_latencies(run)


def cold(server, scale, names, unseen):
    """The time to the first token on a busy server, for adapters that are loaded, new and evicted."""
    mixed = names[: scale.mixed]

    def first_token(what, adapters):
        _, probes = server.run_together((scale.steady, mixed), (scale.probes, adapters))
        return show(f"Median first token with {what} under load, ms", [probes.first_token_ms.p50], digits=1)

    loaded = first_token("a loaded adapter", mixed)
    new = first_token("a new adapter", unseen)
    show("  as a ratio", [new / loaded], digits=2)
    load_adapters(server, scale, names[: scale.counts[-1]])  # fills the pool with others, which evicts `unseen`
    load_adapters(server, scale, mixed)
    evicted = first_token("an evicted adapter", unseen)
    show("  as a ratio", [evicted / loaded], digits=2)


def high_rank(server, scale, names, rounds):
    load_adapters(server, scale, names)
    rates = [server.run(scale.reference, names).output_tokens_per_second for _ in range(rounds)]
    show(f"Output tokens/s, {len(names)} adapters of rank {scale.high_rank}", rates)


def small_card(server, scale, names):
    """A server with default budgets in the memory of a 24 GB card, though at the speed of the card at hand."""
    load_adapters(server, scale, names)
    run = server.run(scale.reference, names)
    metrics = server.metrics()
    limit = f"In {scale.small_memory_limit / 2**30:.3g} GiB"
    show(f"{limit}: KV tokens", [metrics["kv_blocks"] * BLOCK_TOKENS], least=scale.least_small_kv_tokens)
    show("  mean rows in a step", [metrics["batch_size_sum"] / metrics["batch_size_count"]], digits=1)
    show("  pre-emptions", [metrics["preemptions_total"]])
    show(f"  output tokens/s, {len(names)} adapters", [run.output_tokens_per_second])
    show_latencies(run)


def show_latencies(run):
    for what, spread in ("first token", run.first_token_ms), ("gap between tokens", run.gap_ms):
        show(f"  {what}, median, ms", [spread.p50], digits=1)
        show(f"  {what}, p99, ms", [spread.p99], digits=1)

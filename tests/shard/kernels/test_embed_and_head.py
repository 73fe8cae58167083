"""Adapters on the embedding and the head, in scattered pages, against whole tables; and what they cost."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.lora.packed import PackedHeader, pack
from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.models.embed_and_head import EmbedAndHead
from lorafleet_shard.platform.collectives import Collectives
from tests.support.stack import BACKENDS, make_device
from tests.support.traffic import Operators, count_reads

VOCAB = 150
TABLE_MODULES = ("embed_tokens", "lm_head")


def make_config(hidden, vocab=VOCAB):
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": 2, "vocab_size": vocab}
    return llama({"model_type": "llama", "num_hidden_layers": 1} | sizes)


def make_embed_and_head(model_config, device, table, pages, slots):
    """For a model whose embedding and head are both `table`. Returns the LoRA pool too."""
    layout = choose_lora_layout(model_config, device.triton)
    pool = LoRAPool(model_config, layout, pb.Capacity(pages=pages, slots=slots), device)
    model = SimpleNamespace(
        config=model_config, collectives=Collectives(), embedding=table, lm_head=lambda x: x @ table.T, head_bias=None
    )
    return EmbedAndHead(model, pool, device), pool


def small_integers(*shape):
    """Their sums and products are exact even in float16, so results can be compared for equality."""
    return torch.randint(-1, 2, shape).float()


def make_adapter(hidden, vocab=VOCAB, ids=(), rank=0, gain=False, shift=False):
    adapter = LoRAWeights(vocab)
    for module, outputs in zip(TABLE_MODULES, (hidden, vocab), strict=True):
        tensors = {}
        if ids:
            tensors |= {"ids": torch.tensor(ids, dtype=torch.int32), "rows": small_integers(len(ids), hidden)}
        if rank:
            tensors |= {"tall": small_integers(vocab, rank), "wide": small_integers(rank, hidden)}
        if gain:
            tensors["gain"] = small_integers(outputs)
        if shift and module == "lm_head":
            tensors["shift"] = small_integers(outputs)
        adapter.embed_and_head |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
    return adapter


def install(pool, model_config, adapters):
    """In slots from 1 on. Pages come in threes, in a random order, and those not taken hold NaN."""
    pool.pages.fill_(torch.nan)
    free = torch.arange(len(pool.pages)).view(-1, 3)[torch.randperm(len(pool.pages) // 3)].flatten().tolist()
    for slot, adapter in enumerate(adapters, 1):
        header, pages = pack(adapter, model_config, pool.layout, pool.pages.dtype)
        own = free[: len(pages)]
        free = free[len(pages) :]
        pool.pages[own] = pages.to(pool.pages.device)
        pool.set_slot(slot, header, own)


def merged(adapter, module, table):
    """The whole table, the gain plus 1, and the shift."""
    tensors = {name.removeprefix(f"{module}."): tensor for name, tensor in adapter.embed_and_head.items()}
    table = F.pad(table, (0, 0, 0, adapter.vocab_size - len(table))).clone()
    if "ids" in tensors:
        table[tensors["ids"]] = tensors["rows"]
    if "tall" in tensors:
        table += tensors["tall"] @ tensors["wide"]
    return table, 1 + tensors.get("gain", 0), tensors.get("shift", 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("hidden", "dtype"), [(128, "float16"), (72, "float32")])
def test_a_mixed_batch_gets_what_each_adapters_whole_tables_give(backend, hidden, dtype):
    torch.manual_seed(0)
    model_config = make_config(hidden)
    device = make_device(backend, model_config, dtype)
    table = small_integers(VOCAB, hidden)
    embed_and_head, pool = make_embed_and_head(
        model_config, device, table.to(device.torch_device, device.dtype), pages=900, slots=5
    )
    adapters = [
        LoRAWeights(VOCAB),
        make_adapter(hidden, VOCAB + 3, ids=range(1, VOCAB + 3, 2), rank=17, gain=True, shift=True),
        make_adapter(hidden, ids=[7]),
        make_adapter(hidden, vocab=40, rank=3),
        make_adapter(hidden, shift=True),
        LoRAWeights(20),
    ]
    install(pool, model_config, adapters[1:])
    # Adapter 1 has more tokens than any kernel's span, and adapter 2 comes twice.
    lora_slots = np.array([0, *[1] * 34, 2, 2, 2, 0, 3, 4, 5, 2])
    tokens = torch.tensor([7, 0, 1, 2, VOCAB + 1, VOCAB + 2, *range(60, 89), 6, 7, 8, 7, 39, 7, 19, 7])
    hidden_states = small_integers(len(lora_slots), hidden)

    embedded = embed_and_head.embed(tokens.to(device.torch_device), lora_slots).cpu().float()
    logits = embed_and_head.logits(hidden_states.to(device.torch_device, device.dtype), lora_slots).cpu().float()

    for index, slot in enumerate(lora_slots):
        embedding, gain, _ = merged(adapters[slot], "embed_tokens", table)
        assert torch.equal(embedded[index], embedding[tokens[index]] * gain), index
        head, gain, shift = merged(adapters[slot], "lm_head", table)
        expected = F.pad(head @ hidden_states[index] * gain + shift, (0, VOCAB + 3 - len(head)), value=-torch.inf)
        assert torch.equal(logits[index], expected), index


def saved_head(backend):
    """The embedding and head, and the pool, of a model with one adapter, which replaces every row."""
    torch.manual_seed(0)
    model_config = make_config(64)
    embed_and_head, pool = make_embed_and_head(
        model_config, make_device(backend, model_config), small_integers(VOCAB, 64), pages=300, slots=1
    )
    install(pool, model_config, [make_adapter(64, ids=range(VOCAB))])
    return embed_and_head, pool


@pytest.mark.interpreter
def test_the_kernels_read_a_saved_head_once_for_32_rows(monkeypatch):
    embed_and_head, pool = saved_head("interpreter")
    reads = count_reads(monkeypatch, pool.pages)
    embed_and_head.logits(small_integers(32, 64), np.ones(32, np.int64))
    assert reads.max() == 1
    assert reads.sum() == VOCAB * (64 + 1)  # and each row's id


def test_a_cpu_multiplies_a_saved_head_where_it_lies():
    _, pool = saved_head("cpu")
    storage = pool.pages.untyped_storage().data_ptr()
    row_views = [rows for _, rows in pool.row_views(1, "lm_head.rows")]
    copied = [rows for rows in row_views if rows.untyped_storage().data_ptr() != storage]
    assert sum(map(len, row_views)) == VOCAB
    assert all(len(rows) == 1 for rows in copied)
    assert len(copied) < len(row_views) - len(copied) < VOCAB / 4


@pytest.mark.interpreter
def test_more_adapters_on_the_embedding_and_head_add_no_operator_and_no_table_is_copied(monkeypatch):
    model_config = make_config(4096, vocab=128_256)
    device = make_device("interpreter", model_config, "bfloat16")
    device.torch_device = torch.device("meta")  # its tensors have no values, so any wait for one raises
    seen = Operators(monkeypatch)
    embed_and_head, pool = make_embed_and_head(
        model_config, device, device.zeros(model_config.vocab_size, model_config.hidden_size), pages=8, slots=32
    )
    vocab = model_config.vocab_size + 3
    shapes = {"ids": (vocab, 2), "rows": (vocab, 4096), "tall": (vocab, 16), "wide": (16, 4096), "gain": (4096, 1)}
    everything = {f"{module}.{name}": (0, *shape) for module in TABLE_MODULES for name, shape in shapes.items()}
    for slot in range(1, 33):
        header = PackedHeader(vocab + slot, [(0, 0, 0)] * model_config.num_modules, embed_and_head=everything)
        pool.set_slot(slot, header, [0])
    tokens = device.zeros(33, dtype=torch.int64)
    hidden_states = device.zeros(33, model_config.hidden_size)

    def step(adapters):
        lora_slots = np.minimum(np.arange(33), adapters)
        seen.counts.clear()
        seen.bytes_written = 0
        with seen:
            embed_and_head.embed(tokens, lora_slots)
            logits = embed_and_head.logits(hidden_states, lora_slots)
        assert seen.bytes_written < 2.1 * logits.nbytes  # the base's logits, and its copy with room for more tokens
        return seen.counts.copy()

    assert step(1) == step(32)
    assert seen.counts.total() <= 18

"""A model whose layers differ in heads, head size, window, RoPE and MLP width is served and sized layer by layer."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from lorafleet_shard.config.families import FAMILIES, qwen3
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.sizes import BLOCK_TOKENS, PENALTY_BYTES, sizes
from lorafleet_shard.errors import ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.warmup import probe, self_check
from tests.support.models import SHAPE, Model, prompt
from tests.support.stack import SLOW_BACKENDS, SLOW_TRITON, Stack
from tests.support.threaded_shards import assert_shards_agree

# Each layer's changes to config.json. The last has the first's heads, but sees further back.
LAYERS = [
    {"head_dim": 8, "use_sliding_window": True, "sliding_window": 7},
    {"head_dim": 20, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 136},
    {"head_dim": 8, "intermediate_size": 40, "rope_parameters": {"rope_type": "default", "rope_theta": 30.0}},
]
COMMON = SHAPE | {"num_hidden_layers": len(LAYERS), "attention_bias": True}


def unequal_qwen3(config):
    """The family: each layer is what it would be in a Qwen3 with that layer's changes."""
    layers = []
    for index, changes in enumerate(LAYERS):
        kind = "sliding_attention" if "sliding_window" in changes else "full_attention"
        layers.append(qwen3(config | changes | {"layer_types": [kind] * len(LAYERS)}).layers[index])
    return replace(qwen3(config), layers=tuple(layers))


class LayerWithOwnConfig(Qwen3DecoderLayer):
    """Transformers' layer, with its own RoPE and mask in place of those that the model makes for all layers."""

    def __init__(self, changes, index):
        config = transformers.Qwen3Config(**COMMON | changes, attn_implementation="eager")
        super().__init__(config, index)
        self.rope = Qwen3RotaryEmbedding(config)
        self.window = changes.get("sliding_window", config.max_position_embeddings)

    def forward(self, x, position_ids, **_):
        ages = position_ids[0, :, None] - position_ids[0]
        mask = torch.where((ages >= 0) & (ages < self.window), 0.0, -torch.inf)[None, None]
        return super().forward(x, attention_mask=mask, position_embeddings=self.rope(x, position_ids))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    base = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**COMMON))
    base.model.layers = torch.nn.ModuleList(LayerWithOwnConfig(changes, i) for i, changes in enumerate(LAYERS))
    for name, weight in base.named_parameters():
        torch.nn.init.normal_(weight, mean=1 if "norm" in name else 0, std=0.15)
    root = tmp_path_factory.mktemp("unequal")
    base.save_pretrained(root / "model")
    path = root / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "unequal_qwen3"}))

    model = Model(root, root / "model", base)
    model.add_adapter("plain", 16)
    model.add_adapter("affine", 5, use_dora=True, bias="all", modules_to_save=["q_norm", "k_norm"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "unequal_qwen3", unequal_qwen3)
        yield model


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_a_mixed_batch_matches_peft_after_warm_up(model, backend):
    stack = Stack(model, backend, rows=3, prefill_tokens=14)
    if backend != "interpreter":  # there it takes long, and the self-check below makes the same launches
        probe.warm_up(stack.runner)
    stack.assert_matches_peft([("plain", prompt(19), 3), (None, prompt(9, 1), 3), ("affine", prompt(10, 2), 2)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_self_check_passes_with_an_adapter_on_each_kind_of_layer(model, backend):
    stack = Stack(model, backend, rows=2, prefill_tokens=2, context=16)
    self_check.run(stack.runner, stack.decoder)
    assert stack.runner.workspace.pool.module_table[1, :, 2].all()


def test_the_planned_sizes_are_those_that_are_allocated(model):
    model_config = load_model_config(model.folder)
    planned = sizes(model_config, "float32", "cpu", triton=False)
    stack = Stack(model, "cpu", windows=[])
    workspace = stack.runner.workspace

    assert [cache.shape[2:] for cache in workspace.kv_caches] == [(2, 8), (1, 20), (2, 8)]
    assert planned.block == sum(cache[:, :BLOCK_TOKENS].nbytes for cache in workspace.kv_caches)
    assert planned.weights == sum(weight.nbytes for weight in model.base.parameters())
    assert choose_lora_layout(model_config, triton=False).pages(model_config, 16) == stack.prepare("plain").pages
    rope_bytes = sum(table[0].nbytes for table in workspace.cos_sin_caches)
    assert planned.scratch_per_position == rope_bytes + PENALTY_BYTES


def test_the_layer_with_the_fewest_heads_limits_the_shards(model):
    with pytest.raises(ModelError, match="4 query heads; --num-shard 4 is the most"):
        load_model_config(model.folder).split(5)


def test_three_shards_give_the_hidden_states_of_one(model, tmp_path):
    assert_shards_agree(model, "affine", tmp_path)

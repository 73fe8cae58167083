"""The table of RoPE's cosines and sines, against Transformers'."""

import pytest
import torch
import transformers
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from lorafleet_shard.config.families import phi3
from lorafleet_shard.kernels.rope import cos_sin_cache


@pytest.mark.parametrize("length", [4096, 131072])
def test_longrope_rounds_as_transformers_does_since_a_position_multiplies_any_difference(length):
    factors = {"short_factor": [1 + i / 30 for i in range(48)], "long_factor": [1 + i / 3 for i in range(48)]}
    config = transformers.Phi3Config(max_position_embeddings=131072, rope_scaling={"type": "longrope"} | factors)
    model = phi3(config.to_dict())
    cos, sin = Phi3RotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])
    expected = torch.cat([cos[0, :, :48], sin[0, :, :48]], 1)
    layer = model.layers[0]
    found = cos_sin_cache(layer.rope_parameters, layer.head_dim, length, long=length > model.short_rope_context)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)

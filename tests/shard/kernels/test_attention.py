import pytest
import torch

from tests.support.stack import TRITON


@pytest.mark.parametrize("backend", TRITON)
def test_soft_capped_scores_match_plain_attention(backend):
    from lorafleet_shard.kernels.triton.attention import attend

    torch.manual_seed(0)
    with torch.device("cuda" if backend == "gpu" else "cpu"):
        q, keys, values = 3 * torch.randn(3, 16, 16)
        work, blocks = torch.tensor([[0, 16, 0, 0], [0, 0, 0, 0]], dtype=torch.int32)
        scores = (2 * (q @ keys.T / 4 / 2).tanh()).masked_fill(torch.ones(16, 16).triu(1).bool(), -torch.inf)
    attend[1, 1, 1](q, keys, values, None, work, blocks, 4, 1 / 4, 1, 1, 16, 16, 16, 0, 16, 16, 1, SOFT_CAP=2.0)
    torch.testing.assert_close(q, scores.softmax(1) @ values, atol=1e-4, rtol=0)

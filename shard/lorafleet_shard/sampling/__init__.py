"""From logits to tokens: logits processors, grammars, the sampler and prompt logprobs.

A new sampling option is declared in the router's sampling_params.py, and applied in one of two places:

- **The logits processors** change a row's logits before a token is drawn, as penalties, biases and grammars do. This
  is the simpler place, since one piece of PyTorch serves every device. Give the option a field in shard.proto's
  `Rules`, and read it in `LogitsProcessors.apply`.
- **The sampler** draws the token, with the temperature and filters such as top-k. It is the faster place, since it is
  fused on a GPU, but the option has to be written for both kernels. Give it a field in shard.proto's `Sampling`, which
  makes it a column of the sampler's `rows`, and go on as `kernels/sampling.py` describes.
"""

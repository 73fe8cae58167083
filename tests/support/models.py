"""Models and adapters saved by Transformers and PEFT themselves, and PEFT's answers for them."""

import copy
import json
import random
import shutil
import zlib
from functools import cache

import tokenizers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

transformers.utils.logging.disable_progress_bar()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Phi-3 keeps these projections fused.
JOINED = dict.fromkeys(ALL[:3], "qkv_proj") | dict.fromkeys(ALL[4:6], "gate_up_proj")
VOCAB = 320
BOS = 0
EOS = 1
OTHER_END = 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# Its queries grow every 8 positions.
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}


def prompt(length, seed=0, vocab=VOCAB):
    """Random token ids, none of them special."""
    return random.Random(seed).choices(range(3, vocab), k=length)


@cache
def byte_level_tokenizer():
    """Adds BOS itself, like Llama 3's."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick brown fox jumps over the lazy dog while another adapter answers a question about weather"
    inner.train_from_iterator([text], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


class Model:
    """A base model with a folder of adapters, and PEFT's answers for them. `folder` is what a server is given."""

    def __init__(self, root, folder, base):
        self.folder = folder
        self.base = base.eval()
        self.adapters = root / "adapters"
        self.adapters.mkdir()
        self._references = {}
        self._vocabs = {}

    def add_adapter(self, name, rank=8, targets=ALL, seed=None, strength=0.5, vocab=None, tables=False, **config):
        """Saves an adapter and returns its folder. Its weights are random, since a fresh adapter changes nothing.

        `vocab` resizes the model first. With `tables` or `vocab`, the embedding and head are saved too.
        """
        torch.manual_seed(zlib.crc32(name.encode()) if seed is None else seed)
        # PEFT adds to the lists that it is given, so it gets copies.
        targets = copy.copy(targets)
        config = copy.deepcopy(config)
        if self.base.config.model_type == "phi3":
            targets = sorted({JOINED.get(name, name) for name in targets})
        config = LoraConfig(
            r=rank, target_modules=targets, **{"lora_alpha": 2 * rank, "task_type": "CAUSAL_LM"} | config
        )
        model = get_peft_model(self._copy(vocab), config)
        for key, weight in model.named_parameters():
            if "lora_B" in key or "lora_embedding_A" in key:
                torch.nn.init.normal_(weight, std=strength / rank**0.5 / (10 if "embedding" in key else 1))
            elif weight.requires_grad and "lora_A" not in key:
                weight.data += 0.1 * torch.randn_like(weight)
        self._vocabs[name] = vocab
        model.save_pretrained(self.adapters / name, save_embedding_layers=bool(tables or vocab))
        self.forget(name)
        return self.adapters / name

    def add_three_adapters(self, **options):
        self.add_adapter("a", 8, **options)
        self.add_adapter("b", 20, ["q_proj", "v_proj"], **options)
        self.add_adapter("c", 3, ["k_proj", "o_proj", "up_proj", "down_proj"], **options)

    def copy_adapter(self, source, name, tensors=None, **config):
        """`tensors` maps the saved dict to a new one, and `config` overrides fields."""
        folder = shutil.copytree(self.adapters / source, self.adapters / name, dirs_exist_ok=True)
        if tensors:
            changed = tensors(load_file(self.adapters / source / "adapter_model.safetensors"))
            save_file({key: value.clone() for key, value in changed.items()}, folder / "adapter_model.safetensors")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        self.forget(name)
        return folder

    def forget(self, name):
        """Makes the next comparison read the adapter's files again."""
        self._references.pop(name, None)

    @torch.no_grad()
    def logprobs(self, adapter, prompt, tokens):
        """Unmerged PEFT's float32 distribution before each of `tokens`: (tokens, vocab)."""
        if adapter and adapter not in self._references:
            self._references[adapter] = PeftModel.from_pretrained(
                self._copy(self._vocabs.get(adapter)), self.adapters / adapter
            ).eval()
        model = self._references[adapter] if adapter else self.base
        logits = model(input_ids=torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        return logits.log_softmax(1)

    def assert_matches(self, adapter, prompt, tokens, logprobs):
        """These are PEFT's greedy tokens with PEFT's logprobs, and an adapter's are not the base's."""
        expected = self.logprobs(adapter, prompt, tokens)
        index = torch.tensor(tokens)[:, None]
        assert tokens == expected.argmax(1).tolist(), adapter
        torch.testing.assert_close(torch.tensor(logprobs), expected.gather(1, index)[:, 0], atol=1e-3, rtol=0)
        if adapter and max(prompt + tokens) < self.base.config.get_text_config().vocab_size:
            base = self.logprobs(None, prompt, tokens).gather(1, index)[:, 0]
            assert (base - torch.tensor(logprobs)).abs().max() > 0.01, f"{adapter} changes nothing"

    def _copy(self, vocab):
        model = copy.deepcopy(self.base)
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        return model


class TinyModel(Model):
    """A random model of a Transformers family, saved with a tokenizer.

    `config` overrides fields of SHAPE. For a multimodal family, its `text_config` does.
    """

    def __init__(self, root, family="llama", **config):
        torch.manual_seed(0)
        if "text_config" in config:
            config["text_config"] = SHAPE | config["text_config"]
        else:
            config = SHAPE | config
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(config))
        base = _causal_lm_class(config).from_config(config)
        for key, weight in base.named_parameters():
            if weight.ndim == 1:  # norms and biases start as ones and zeros, which would hide mistakes
                torch.nn.init.normal_(weight, mean=1.0 if "norm" in key else 0.0, std=0.3)
            if key.endswith("A_log"):  # a state that is soon forgotten would hide that it was lost
                weight.data -= 2
        for key, buffer in base.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
            if key.endswith("e_score_correction_bias"):
                buffer.uniform_(-0.3, 0.3)
        base.save_pretrained(root / "model", max_shard_size="60KB")
        self.tokenizer = byte_level_tokenizer()
        self.tokenizer.save_pretrained(root / "model")
        super().__init__(root, root / "model", base)


def _causal_lm_class(config):
    """A multimodal model gets the class that its real checkpoints name."""
    is_multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM

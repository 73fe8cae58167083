"""An adapter's added tokens over the base's tokenizer, against the adapter's own whole tokenizer."""

import json
import random

import psutil
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lorafleet_router.errors import RequestError
from lorafleet_router.text.detokenizer import detokenizer
from lorafleet_router.text.token_overlay import AddedToken
from lorafleet_router.text.tokenizer import Tokenizer

CORPUS = "the quick brown fox jumps over the lazy dog while another adapter answers"
RESERVED = [f"<unused{number}>" for number in range(12)]
NEW = ["<call>", "<call>x", "ll><", "Dog", "azy", "é", "the end", "d1>", "1><un", " gap", "\n\n", "日本", "[7]", "fox"]
FILLERS = [*CORPUS.split(), " ", " ", " ", "  ", "\n", "\t", "_", "x", "DOG", "e\u0301", "語", "<", "<unused99>", "<s>"]
KINDS = ["byte level", "byte level with a prefix", "first", "always", "never", "prepending normalizer", "unigram"]


def base_tokenizer(kind):
    """A byte-level one has the reserved tokens outside its model, as Llama 3 does, and the others inside, as Gemma."""
    inner = tokenizers.Tokenizer(models.BPE(byte_fallback=not kind.startswith("byte level")))
    if kind.startswith("byte level"):
        inner.normalizer = normalizers.NFC()
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "byte level")
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        inner.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        names = ["<s>", *RESERVED, *(f"<0x{byte:02X}>" for byte in range(256))]
        inner.train_from_iterator([CORPUS], trainers.BpeTrainer(special_tokens=names, show_progress=False))
        model = inner.model
        if kind == "unigram":
            vocab = inner.get_vocab()
            model = models.Unigram([(name, -1.0) for name in sorted(vocab, key=vocab.get)], 0, byte_fallback=True)
        inner = tokenizers.Tokenizer(model)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        inner.decoder = decoders.Sequence(steps)
        if kind == "prepending normalizer":
            inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        elif kind == "unigram":
            inner.normalizer = normalizers.Lowercase()
            inner.pre_tokenizer = pre_tokenizers.Metaspace()
        else:
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    inner.add_special_tokens([*RESERVED, "<s>"])
    start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", inner.token_to_id("<s>"))])
    inner.post_processor = processors.Sequence([processors.ByteLevel(), start])
    return inner


def whole_tokenizer(base, rng):
    """The base's tokenizer.json with random tokens added, renamed and given other flags, as Transformers reads it."""
    fields = json.loads(base.to_str())
    tokens = {token["id"]: token for token in fields["added_tokens"]}
    free = base.get_vocab_size()
    reserved = rng.sample(RESERVED[:4], 4)
    for content in rng.sample([*NEW, "<s>", RESERVED[5]], 4):
        token_id = base.token_to_id(content)
        if token_id is None and rng.random() < 0.3:
            old_name = reserved.pop()
            token_id = base.token_to_id(old_name)
            vocab = fields["model"]["vocab"]
            if isinstance(vocab, list):
                vocab[token_id][0] = content = f"<{content}>"
            elif old_name in vocab:
                vocab[content := f"<{content}>"] = vocab.pop(old_name)
            else:
                content = f"<{content}>"
        elif token_id is None:
            token_id = free
            free += 1
        flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
        special = content in ("<s>", RESERVED[5]) or rng.random() < 0.3
        flags["normalized"] &= not special
        flags["lstrip"] &= not content.isspace()  # the library panics at some of these
        # A whole Unigram model has a renamed token too, and so finds it even inside a word.
        flags["single_word"] &= not (token_id < base.get_vocab_size() and fields["model"]["type"] == "Unigram")
        tokens[token_id] = {"id": token_id, "content": content, "special": special, **flags}
    fields["added_tokens"] = [tokens[token_id] for token_id in sorted(tokens)]
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(fields)))
    return whole, [AddedToken(**token) for token in fields["added_tokens"]]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_offsets_and_text_are_those_of_the_adapters_own_tokenizer(kind):
    inner = base_tokenizer(kind)
    base = Tokenizer(inner)
    rng = random.Random(kind)
    for _ in range(25):
        whole, listed = whole_tokenizer(inner, rng)
        own = base.own_tokens(listed, has_flags=True)
        base.check_tokens(own, plain=0)
        tokenizer = base.with_tokens(own)
        # Unigram would make the old token of an old name, which has a test of its own.
        words = [*FILLERS, *RESERVED[4 if kind == "unigram" else 0 : 7], *[token.content for token in own] * 4]
        for _ in range(20):
            text = "".join(rng.choices(words, k=rng.randrange(10)))
            special = rng.random() < 0.5
            expected = whole(text, add_special_tokens=special, return_offsets_mapping=True)
            ids = expected["input_ids"]
            assert tokenizer.encode(text, special, limit=999) == ids, (text, own)
            assert tokenizer.encode_with_offsets(text, special).offsets == expected["offset_mapping"]
            assert [tokenizer.id_to_token(token) for token in ids] == whole.convert_ids_to_tokens(ids)
            assert tokenizer.decode(ids, continues=False, special=True) == whole.decode(ids)
            answer = whole.decode(ids, skip_special_tokens=True)
            assert tokenizer.decode(ids, continues=False) == answer
            stream = detokenizer(tokenizer, continues=False)
            assert "".join(map(stream.push, ids)) + stream.flush() == answer
        for word in words:
            assert tokenizer.token_id(word) == whole.backend_tokenizer.token_to_id(word)
    assert base.encode("<call>", False, 99) == inner.encode("<call>", add_special_tokens=False).ids


def plain_token(token_id, content):
    return AddedToken(token_id, content, special=False, lstrip=False, rstrip=False, single_word=False, normalized=False)


def test_an_old_name_never_becomes_the_token_that_took_its_id():
    base = Tokenizer(base_tokenizer("unigram"))
    tokenizer = base.with_tokens((plain_token(base.token_id("<unused0>"), "<call>"),))
    with pytest.raises(RequestError, match="'<unused0>', a token that this adapter has renamed"):
        tokenizer.encode("a <unused0>", False, 99)


def test_tokens_at_which_the_library_panics_give_a_400():
    base = Tokenizer(inner := base_tokenizer("first"))
    free = inner.get_vocab_size()
    own = (plain_token(free, "<call>")._replace(rstrip=True), plain_token(free + 1, "\n")._replace(lstrip=True))
    with pytest.raises(RequestError, match="check their lstrip and rstrip"):
        base.with_tokens(own).encode("<call>\n a", False, 99)


def test_a_list_without_flags_changes_none_of_the_bases_tokens():
    base = Tokenizer(base_tokenizer("first"))
    assert base.own_tokens([plain_token(0, "<s>")._replace(normalized=True)], has_flags=False) == ()


def test_many_adapters_with_tokens_share_the_vocabulary_and_its_placeholders():
    inner = tokenizers.Tokenizer(models.WordLevel({str(number): number for number in range(50_000)}, "0"))
    inner.add_special_tokens([f"<unused{number}>" for number in range(6000)])
    base = Tokenizer(inner)
    before = psutil.Process().memory_info().rss
    adapters = [base.with_tokens((plain_token(56_000, f"<own {number}>"),)) for number in range(200)]
    for number, tokenizer in enumerate(adapters):
        assert tokenizer.encode(f"7<own {number}><unused5>", False, 99) == [7, 56_000, 50_005]
    assert psutil.Process().memory_info().rss - before < 20 << 20  # two whole copies would take more

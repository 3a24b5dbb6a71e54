"""Tiny random masked language models, with tokenizers that are built here."""

import string
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

WORDS = [
    "topic",
    "is",
    "the",
    "a",
    "play",
    "music",
    "set",
    "alarm",
    "rain",
    "weather",
    "wake",
    "me",
]
POSITIONS = 40


@cache
def wordpiece():
    """Like BERT's. A word that it does not know falls into letters."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = [prefix + letter for letter in string.ascii_lowercase for prefix in ("", "##")]
    tokens = dict.fromkeys([*special, *WORDS, *letters, *".:[]"])
    core = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = "pad_token", "unk_token", "cls_token", "sep_token", "mask_token"
    return _wrapped(core, dict(zip(names, special, strict=True)))


@cache
def byte_level():
    """Like RoBERTa's, in which a space belongs to the next word."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([" Topic " + " ".join(WORDS)], trainer)
    core.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    names = "cls_token", "pad_token", "sep_token", "unk_token", "mask_token"
    return _wrapped(core, dict(zip(names, special, strict=True)))


def _wrapped(core, special):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def tiny(model_type="bert", dtype=torch.float64, **options):
    """A model in training mode, with dropout and with no weight at a neutral value."""
    tokenizer = byte_level() if "roberta" in model_type else wordpiece()
    inner = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 24}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2} | inner
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=POSITIONS,
        **sizes | options,
    )
    model = transformers.AutoModelForMaskedLM.from_config(config).to(dtype)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.2 * torch.randn_like(param)
    return model.train(), tokenizer

"""Small models with random weights, saved as vLLM loads them."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

VOCABULARY = 256
# Weights this large make attention sharp, so that a wrong mask or score changes the result.
SPREAD = 0.15
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": SPREAD,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save(folder, model_class, config):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    return model


def token_prompts(*lengths):
    random = np.random.default_rng(0)
    return [{"prompt_token_ids": random.integers(3, VOCABULARY, n).tolist()} for n in lengths]


def images(*sizes):
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]


def tokenizer(**special):
    """The words are w0, w1 and so on. `special` names more tokens, which are numbered from 3."""
    words = ["<pad>", "<bos>", "<eos>", *special.values()]
    words += ["\n" * count for count in range(1, 5)]  # Gemma 3 puts them around an image.
    words += [f"w{i}" for i in range(VOCABULARY - len(words))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+|\S+"), "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=special,
    )

"""Small language models of each way in which transformers takes a loss, with a vocabulary of any size."""

import pytest
import torch
import transformers

from tests.support.toys import llama


def _seeded(kind, config, **sizes):
    torch.manual_seed(0)
    return kind(config(**sizes, attn_implementation="eager", use_cache=False))


def gpt2(layers, width, vocab):
    """Its head is tied to its embedding."""
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 2, "n_positions": 256, "bos_token_id": 1, "eos_token_id": 1}
    return _seeded(transformers.GPT2LMHeadModel, transformers.GPT2Config, vocab_size=vocab, **sizes)


def t5(layers, width, vocab):
    """It calls torch's CrossEntropyLoss itself."""
    sizes = {"d_model": width, "d_kv": width // 2, "d_ff": 2 * width, "num_layers": layers, "num_heads": 2}
    kind, config = transformers.T5ForConditionalGeneration, transformers.T5Config
    return _seeded(kind, config, vocab_size=vocab, decoder_start_token_id=0, **sizes)


def bart(layers, width, vocab):
    """It adds a bias to its logits."""
    sizes = {"layers": layers, "attention_heads": 2, "ffn_dim": 2 * width}
    both = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    kind, config = transformers.BartForConditionalGeneration, transformers.BartConfig
    return _seeded(kind, config, vocab_size=vocab, d_model=width, max_position_embeddings=256, **both)


def decoder(layers, width, vocab):
    return llama(layers, width, vocab=vocab)


def lora(layers, width, vocab):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(decoder(layers, width, vocab), config)

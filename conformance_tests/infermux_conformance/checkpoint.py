"""The suite's model: a tiny seeded Llama with its tokenizer, made on the spot.

Half of its width is an ordinary random network, whose greedy reply depends on the whole context and never
ends. The other half is a lookup table: after a trigger such as `[unicode]`, it spells out a script.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from infermux_conformance.families import in_family
from infermux_conformance.newer_families import in_newer_family, is_newer

BEGIN, END, OTHER_END = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
WINDOW = 512
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
#: What follows each trigger, token by token. No token has two successors.
SCRIPTS = {
    "[unicode]": [*(bytes([byte]) for byte in "很🙂".encode()), END],
    "[thai]": ["ส".encode(), "วัส".encode(), "ดี".encode(), END],
    "[near stop]": [b"a E", b"N", END],
    "[stop inside]": [b"a ", b"EN", b"D!x", END],
    "[stop across]": [b"a", b" END", b"!", END],
    "[other end]": [b"bye", OTHER_END],
}
_WORDS = [b"Hello", b" world", b" the", b" ferry", b" island", b" winter", b" stone", b" light", b" north"]
_LETTERS = [bytes([letter]) for letter in b"bcdefghijklmnopqrstuvwxyz ,."]
_RANDOM_WIDTH = _SCRIPT_WIDTH = 32


def write_checkpoint(folder: Path, *, seed: int = 0, **changes: object) -> Path:
    """`changes` override `config.json`; `families.FAMILIES` has those that make other architectures."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(END), tokenizer.token_to_id(OTHER_END)]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": _RANDOM_WIDTH + _SCRIPT_WIDTH,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": WINDOW,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        "bos_token_id": tokenizer.token_to_id(BEGIN),
        "eos_token_id": ends,
    } | changes
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BEGIN,
        "eos_token": END,
        "chat_template": TEMPLATE,
    }
    rng = np.random.default_rng(seed)
    llama, scripted = _weights(config, tokenizer, rng), slice(-_SCRIPT_WIDTH, None)
    config, tensors = (
        in_newer_family(config, llama, rng, scripted) if is_newer(config) else in_family(config, llama, rng)
    )
    files = {
        "config": config,
        "generation_config": {"eos_token_id": ends},
        "tokenizer_config": tokenizer_config,
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2), encoding="utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _spelling(token):
    """A token's name in a byte-level vocabulary, where each byte is one visible character."""
    if isinstance(token, str):
        return token
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 0xFF))
    table = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    return "".join(table[byte] for byte in token)


def _tokenizer():
    names, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    for word in map(_spelling, _WORDS):
        merges += [(word[:length], word[length]) for length in range(1, len(word))]
    names += ["".join(pair) for pair in merges]
    names += [_spelling(token) for script in SCRIPTS.values() for token in script if isinstance(token, bytes)]
    vocabulary = {name: index for index, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(dict.fromkeys(merges))))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BEGIN, END, OTHER_END])
    tokenizer.add_tokens([AddedToken(trigger, normalized=False) for trigger in SCRIPTS])
    return tokenizer


def _weights(config, tokenizer, rng):
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    scripted = slice(hidden - _SCRIPT_WIDTH, None)

    def random(outputs, inputs, gain=1.0):
        return rng.normal(0, gain / np.sqrt(inputs), (outputs, inputs))

    tensors = {"model.norm.weight": np.ones(hidden)}
    for layer in range(config["num_hidden_layers"]):
        matrices = {
            "self_attn.q_proj": random(queries, hidden, 1.5),
            "self_attn.k_proj": random(keys, hidden, 1.5),
            "self_attn.v_proj": random(keys, hidden),
            "self_attn.o_proj": random(hidden, queries, 3),
            "mlp.gate_proj": random(inner, hidden),
            "mlp.up_proj": random(inner, hidden),
            "mlp.down_proj": random(hidden, inner),
        }
        matrices["self_attn.o_proj"][scripted] = matrices["mlp.down_proj"][scripted] = 0
        for name, matrix in matrices.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = matrix
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                tensors[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.1, len(matrix))
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.8, 1.2, hidden)

    embedding, head = rng.normal(0, 1, (vocabulary, hidden)), np.zeros((vocabulary, hidden))
    # The random half says only letters and words, so that its replies are clean text.
    spoken = [tokenizer.token_to_id(_spelling(token)) for token in (*_LETTERS, *_WORDS)]
    head[spoken] = random(len(spoken), hidden, 3)
    embedding[:, scripted] = head[:, scripted] = 0
    steps = [pair for trigger, script in SCRIPTS.items() for pair in pairwise([trigger, *script])]
    for axis, pair in enumerate(steps, scripted.start):
        token, successor = (tokenizer.token_to_id(_spelling(token)) for token in pair)
        embedding[token] = 0
        embedding[token, axis], head[successor, axis] = 30, 4
    tensors["model.embed_tokens.weight"] = embedding
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = head
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}

"""Tiny seeded embedders and rerankers, in the folders that sentence-transformers reads."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, processors

from infermux.contract.backend import Catalog
from infermux.models.encoders.describing import describe_encoder
from infermux_conformance.checkpoint import BEGIN, END, OTHER_END, write_checkpoint
from infermux_conformance.families import FAMILIES, SLIDING_WINDOW
from infermux_conformance.seeded_tensors import seeded_for

#: The most tokens in a text. It is past any backend's tile of queries, and a multiple of none.
MAX_TOKENS = 300
PROMPTS = {"query": "the ferry: ", "document": ""}


def _encoder(model_type, name, **changes):
    return {"model_type": model_type, "architectures": [f"{name}Model"], "hidden_act": "gelu", **changes}


#: Changes to the suite's `config.json`.
ENCODERS = {
    "bert": _encoder("bert", "Bert"),
    "roberta": _encoder("roberta", "Roberta", type_vocab_size=1),
    "xlm-roberta": _encoder("xlm-roberta", "XLMRoberta", type_vocab_size=1),
    "distilbert": _encoder("distilbert", "DistilBert", dim=64, n_layers=2, n_heads=4, hidden_dim=128),
    "mpnet": _encoder("mpnet", "MPNet"),
    "modernbert": _encoder(
        "modernbert", "ModernBert", global_attn_every_n_layers=2, local_attention=2 * SLIDING_WINDOW
    ),
    "qwen3": FAMILIES["qwen3"],
    "embeddinggemma": FAMILIES["gemma3"]
    | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
}
_MEAN = ("Pooling", {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 64})
_NORMALIZE = ("Normalize", None)


def write_embedder(
    folder: Path, family="bert", *, modules=(_MEAN, _NORMALIZE), catalog=None, **changes
) -> Path:
    """Each of `modules` is a class of sentence-transformers and its config. `family` may be a model type."""
    _write_network(folder, family, changes, catalog, lambda model: model.states)
    rng, listing = np.random.default_rng(1), [("Transformer", "")]
    for number, (kind, config) in enumerate(modules, 1):
        listing.append((kind, f"{number}_{kind}"))
        if config is not None:
            (own := folder / f"{number}_{kind}").mkdir()
            _write_json(own / "config.json", config)
            if tensors := _module_tensors(kind, config, rng):
                safetensors.numpy.save_file(tensors, own / "model.safetensors")
    entries = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(listing)
    ]
    _write_json(folder / "modules.json", entries)
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS, "do_lower_case": False})
    _write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def write_reranker(folder: Path, family="bert", **changes) -> Path:
    """A checkpoint for sequence classification, with one label."""
    name = ENCODERS[family]["architectures"][0].removesuffix("Model").removesuffix("ForCausalLM")
    head = {"architectures": [f"{name}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    _write_network(folder, family, head | changes, None, lambda model: model.score)
    return folder


def _write_network(folder, family, changes, catalog, result_of):
    config = json.loads((write_checkpoint(folder) / "config.json").read_bytes())
    (folder / "generation_config.json").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    first, last = map(tokenizer.token_to_id, (BEGIN, END))
    # RoBERTa and MPNet count positions from pad_token_id, which is 1 in all their checkpoints.
    config |= {"eos_token_id": last, "cls_token_id": first, "sep_token_id": last, "pad_token_id": 1}
    config |= ENCODERS.get(family, {"model_type": family, "architectures": []}) | changes
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A {END}",
        pair=f"{BEGIN} $A {END} $B:1 {END}:1",
        special_tokens=[(BEGIN, first), (END, last)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": OTHER_END,
        "sep_token": END,
        "model_max_length": MAX_TOKENS,
        "model_input_names": ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")],
    }
    _write_json(folder / "tokenizer_config.json", tokenizer_config)
    _write_json(folder / "config.json", config)
    model = describe_encoder(family, config, catalog or Catalog())
    tensors = seeded_for(result_of(model), model.stored_as, np.random.default_rng(0))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _module_tensors(kind, config, rng):
    shapes = {}
    if kind == "Dense":
        shape = (config["out_features"], config["in_features"])
        shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.get("bias", True) else {})
    elif kind == "LayerNorm":
        shapes = dict.fromkeys(("norm.weight", "norm.bias"), (config["dimension"],))
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")

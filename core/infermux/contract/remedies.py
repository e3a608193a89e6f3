"""What to tell someone whose model is in files that infermux does not read."""

from collections.abc import Collection
from pathlib import PurePosixPath

from infermux.contract.errors import ModelError
from infermux.contract.files import ModelFiles

_OTHER_TOKENIZERS = ("tokenizer.model", "spiece.model", "tekken.json", "vocab.json")
_SAVE = 'python -c "import transformers as t; {}"'
_SAVE_TOKENIZER = "t.AutoTokenizer.from_pretrained({name!r}).save_pretrained({folder!r})"
_SAVE_WEIGHTS = (
    "c = t.AutoConfig.from_pretrained({name!r}); "
    "getattr(t, c.architectures[0]).from_pretrained({name!r}).save_pretrained({folder!r})"
)


def unread_weights(name: str, files: Collection[str]) -> ModelError | None:
    """The refusal of a folder or repository with no model in it, if one of its `files` explains that."""

    def first(*patterns: str) -> str | None:
        return min((file for file in files if any(map(PurePosixPath(file).match, patterns))), default=None)

    if pickled := first("pytorch_model*.bin"):
        steps = f"{_SAVE_WEIGHTS}; {_SAVE_TOKENIZER}".format(name=name, folder="OUT")
        return ModelError(
            f"{name} has its weights only in {pickled}, a pickle, which needs PyTorch and can run code. "
            f"Save it as safetensors, and load the folder OUT: {_SAVE.format(steps)}"
        )
    if native := first("consolidated*.safetensors", "consolidated*.pth"):
        return ModelError(
            f"{name} has its weights only in {native}, in Mistral's or Meta's own layout. Use the same model "
            "in transformers' layout, with config.json and model*.safetensors: its publisher's repository "
            "on the hub usually has those too, or one whose name ends in -hf."
        )
    if lone := first("tokenizer.json", *_OTHER_TOKENIZERS):
        if stray := first("*.safetensors"):
            return ModelError(
                f"{name} has {stray}, but no model.safetensors or model.safetensors.index.json. Fetch the "
                "missing one; if this is a LoRA adapter, load its base model and give this as lora_path."
            )
        return ModelError(
            f"{name} holds no model: it has the tokenizer {lone}, but no weights. Put the model's "
            "config.json and model.safetensors beside it."
        )
    return None


def missing_tokenizer(model: ModelFiles) -> ModelError:
    """The refusal of a model without a `tokenizer.json`."""
    other = next(filter(model.find, _OTHER_TOKENIZERS), None)
    folder = str(model.path.parent)
    save = _SAVE.format(_SAVE_TOKENIZER.format(name=model.name if model.revision else folder, folder=folder))
    has = f"only {other}, and no tokenizer.json" if other else "no tokenizer.json"
    return ModelError(
        f"{model.name} has {has}. Put the original model's beside {model.path}, or make one with the "
        f"packages transformers, sentencepiece and protobuf: {save}"
    )

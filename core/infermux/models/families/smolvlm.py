"""SmolVLM and Idefics3: a text model that takes the rows of a vision encoder among its embeddings."""

import attrs

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.network import Network


def _smolvlm(config: ModelConfig, net: Network) -> LanguageModel:
    text = config.section("text_config").with_defaults(model_type="llama")
    text = text.replace(tie_word_embeddings=config.flag("tie_word_embeddings"))
    return attrs.evolve(net.text_model(text, sees_images=True), stored_as={"model.": ("model.text_model.",)})


FAMILIES = [Family(model_types=("idefics3", "smolvlm"), build=_smolvlm, vision="smolvlm")]

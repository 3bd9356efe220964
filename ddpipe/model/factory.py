"""Builds the model that a `ModelConfig` describes."""

from ddpipe.model.config import ModelConfig
from ddpipe.model.protocol import TrainableModel
from ddpipe.model.transformer import Transformer
from ddpipe.model.transformers_lm.config import need_transformers


def build_model(config: ModelConfig) -> TrainableModel:
    if not config.transformers:
        return Transformer(config)
    need_transformers(config.model_type)
    from ddpipe.model.transformers_lm.model import TransformersLM
    from ddpipe.model.transformers_lm.network import explained

    with explained(config.model_type):
        return TransformersLM(config)

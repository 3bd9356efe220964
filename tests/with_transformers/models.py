"""Small random models of many architectures. Importing this needs transformers."""

import json

import torch
import transformers

from ddpipe.data.tokenizer import BUILTIN

SIZES = {
    "vocab_size": 4096,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
GEMMA3 = SIZES | WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9}
QWEN3_5 = SIZES | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 1},
    "gemma2": GEMMA3 | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}},
    "olmo3": SIZES | WINDOW,
    "phi3": SIZES | {"resid_pdrop": 0.1},
    "phi": SIZES,  # its output head has a bias
    "granite": SIZES | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "gpt_oss": SIZES | WINDOW | EXPERTS | {"num_local_experts": 4, "head_dim": 8},
    "phimoe": SIZES | {"num_local_experts": 4},  # in training mode, its router draws at random
    "apertus": SIZES,  # its activation has scalar buffers
    "gemma4_text": SIZES
    | {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 4096, "hidden_size_per_layer_input": 8}
    | {"num_hidden_layers": 4, "layer_types": 2 * WINDOW["layer_types"], "sliding_window": 12}
    | {"num_kv_shared_layers": 2},  # its last blocks read the keys and values of the first
    "gpt2": {"vocab_size": 4096, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 256, "eos_token_id": 0}
    | {"bos_token_id": 0},
    "mamba": {"vocab_size": 4096, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
}


def auto_class(config):
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def save(kind, folder, **changes):
    """Every weight is moved off its initial value, so that a lost bias or gain shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(MODELS[kind])) | changes)
    network = auto_class(config).from_config(config)
    for weight in network.state_dict().values():
        weight += 0.05 * torch.randn_like(weight) * bool(weight.ndim)
    network.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(BUILTIN.read_bytes())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, attn_implementation="eager").eval()

"""Architectures for which no rule was written: the general cases must cover them."""

import pytest
from support.architectures import DECODER, TEXT, VOCABULARY, Architecture
from support.oracle import assert_step_is_exact

SMALL = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HALVES = {
    f"{half}_{size}": count
    for half in ("encoder", "decoder")
    for size, count in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
CASES = {
    "albert": Architecture("albert", "masked", {**TEXT, "embedding_size": 8}),
    "deberta-v2": Architecture(
        "deberta-v2",
        "masked",
        {**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        1e-6,
    ),
    "mpnet": Architecture("mpnet", "class", {**TEXT, "pad_token_id": 1}),
    "bart": Architecture(
        "bart", "sequence", {**SMALL, **HALVES, "d_model": 16, "max_position_embeddings": 32}
    ),
    "opt": Architecture("opt", "causal", {**TEXT, "ffn_dim": 24, "word_embed_proj_dim": 8}, 1e-6),
    "bloom": Architecture("bloom", "causal", {**SMALL, "hidden_size": 16, "n_layer": 2, "n_head": 2}, 1e-6),
    "qwen3": Architecture("qwen3", "causal", DECODER, 1e-6),
    "mamba": Architecture(
        "mamba", "causal", {**SMALL, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, 1e-6
    ),
    "swin": Architecture(
        "swin",
        "image",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 2,
        },
    ),
    "convnext": Architecture(
        "convnext", "image", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "patch_size": 2}
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fast_path_equals_the_loop(name):
    case = CASES[name]
    assert_step_is_exact(
        case.build(), case.loss_fn, case.items(), tolerance=case.tolerance, collate_fn=case.collate_fn
    )

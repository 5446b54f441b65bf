"""GPT-2."""

from edtrainer.models.config import Attention, DecoderConfig
from edtrainer.models.families.family import Family, in_layers
from edtrainer.models.layers.mlp import ACTIVATIONS
from edtrainer.models.settings import Settings

MODULES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
} | in_layers(
    "transformer.h",
    attention_norm="ln_1",
    qkv="attn.c_attn",
    output="attn.c_proj",
    mlp_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
)
DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
_NO_EFFECT = ("n_ctx", "task_specific_params", "reorder_and_upcast_attn")


def read_config(settings: Settings) -> DecoderConfig:
    # Every GPT-2 has dropout in its config, so it is not refused: `train` says that it is off.
    settings.assume(**dict.fromkeys(DROPOUTS, 0.1))
    for name in settings.unread():
        if name in _NO_EFFECT or name.startswith("summary_"):
            settings.get(name)
    settings.fixed(scale_attn_by_inverse_layer_idx=False)
    width, heads = settings.count("n_embd", 768), settings.count("n_head", 12)
    if width % heads:
        settings.invalid("n_head", f"a divisor of n_embd ({width})")
    return DecoderConfig(
        vocab=settings.count("vocab_size", 50_257),
        width=width,
        mlp_width=settings.count("n_inner", 4 * width),
        layers=settings.count("n_layer", 12),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        max_length=settings.count("n_positions", 1024),
        attention=(Attention(rope=None),),
        activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        init_std=settings.number("initializer_range", 0.02),
        tied_head=settings.switch("tie_word_embeddings", True),
        biases=("qkv", "output", "up", "down"),
        fused_qkv=True,
        mlp="plain",
        query_scale=None if settings.switch("scale_attn_weights", True) else 1.0,
        unused_dropout=any(settings.get(name) for name in DROPOUTS),
    )


GPT2 = Family("GPT2LMHeadModel", read_config, MODULES, transposed=True)

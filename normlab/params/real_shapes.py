"""The calls of norms in real models. Widths and heads are from their public configurations."""

from typing import NamedTuple


class RealShape(NamedTuple):
    model: str
    op: str
    fused_add: bool
    rows: int
    width: int
    is_held_out: bool  # no launch setting was chosen with it


# For each op: the model and its use, the rows, and the width. Every second one is held out.
_CALLS = {
    ("layer_norm", False): (
        ("GPT-2, training on 8 x 1024", 8192, 768),
        ("ViT-L/14, 32 images", 32 * 257, 1024),
        ("Whisper large's encoder", 1500, 1280),
        ("SigLIP So400m, 4 images", 4 * 729, 1152),
        ("Swin-T's first stage, 32 images", 32 * 3136, 96),
        ("ConvNeXt-B's third stage, 64 images", 64 * 196, 512),
        ("Falcon 40B, decoding 16", 16, 8192),
        ("GPT-2 XL, decoding 1", 1, 1600),
        ("GPT-NeoX 20B, training on 2048", 2048, 6144),
        ("ViT-22B's QK norm, 2 images", 2 * 257 * 48, 128),
    ),
    ("layer_norm", True): (
        ("BERT base, 32 x 128", 4096, 768),
        ("BERT large, 2 x 384", 768, 1024),
        ("MiniLM, 64 x 256", 16384, 384),
        ("DINOv2-g, 8 images", 8 * 1370, 1536),
        ("StarCoder2 7B, decoding 8", 8, 4608),
        ("GPT-3 175B, training on 2048", 2048, 12288),
        ("OPT 1.3B, a prompt of 256", 256, 2048),
        ("Phi-2, decoding 32", 32, 2560),
    ),
    ("rms_norm", False): (
        ("Llama 3 8B, decoding 1", 1, 4096),
        ("Llama 3 70B, decoding 64", 64, 8192),
        ("Llama 3 8B, a prompt of 512", 512, 4096),
        ("Qwen2.5 7B, a prompt of 1024", 1024, 3584),
        ("Gemma 3 27B, training on 2048", 2048, 5376),
        ("Llama 3.1 405B, training on 2048", 2048, 16384),
        ("Qwen3 8B's QK norm, 4096 tokens", 4096 * 32, 128),
        ("Gemma 3 12B's QK norm, 2048 tokens", 2048 * 16, 256),
        ("Qwen3 8B's QK norm, decoding 8", 8 * 32, 128),
        ("DeepSeek-V3's latent, 4096 tokens", 4096, 512),
        ("Llama 3.1 405B, decoding 8", 8, 16384),
        ("Qwen2.5 0.5B, training on 4 x 2048", 8192, 896),
    ),
    ("rms_norm", True): (
        ("Llama 3 8B, training on 8192", 8192, 4096),
        ("DeepSeek-V3, training on 4096", 4096, 7168),
        ("Mistral NeMo, decoding 32", 32, 5120),
        ("Phi-3 mini, decoding 1", 1, 3072),
        ("Llama 3.2 1B, a prompt of 2048", 2048, 2048),
        ("gpt-oss, a prompt of 512", 512, 2880),
        ("SmolLM2 135M, training on 8 x 2048", 16384, 576),
        ("Gemma 2 2B, training on 4096", 4096, 2304),
    ),
}
REAL_SHAPES = tuple(
    RealShape(model, op, adds, rows, width, is_held_out=bool(index % 2))
    for (op, adds), calls in _CALLS.items()
    for index, (model, rows, width) in enumerate(calls)
)

"""A decoder in the form that onnxruntime-genai's model builder writes, beside ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx.support import parse
from tests.onnx.test_microsoft_support import assert_close, by_onnxruntime, compiled_once, integers, rules_of
from tests.support import random

pytestmark = pytest.mark.external

WIDTH, WORDS, LAYERS = 64, 48, 2
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("key", "value")]


def decoder():
    angles = np.outer(np.arange(400), 10000 ** -(np.arange(8) / 8)).astype(np.float32)
    weights = {"table": random(WORDS, WIDTH), "cos": np.cos(angles), "sin": np.sin(angles)}
    weights |= {"axes": np.int64([1]), "one": np.array(1), "gain": 1 + random(WIDTH) / 8}

    def product(name, x, columns, depth=WIDTH):
        weights[f"{name}_q"] = integers(256, columns, depth // 32, 16, dtype=np.uint8, seed=len(weights))
        weights[f"{name}_s"] = random(columns * depth // 32, seed=len(weights)) / 40
        attributes = f"K={depth}, N={columns}, bits=4, block_size=32, accuracy_level=1"
        return f"{name} = com.microsoft.MatMulNBits<{attributes}>({x}, {name}_q, {name}_s)"

    def norm(name, total, residual, x):
        op = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>"
        return f'{name}, "", "", {total} = {op}({residual}, {x}, gain)'

    lines = [
        "counts = ReduceSum(attention_mask, axes)  last = Sub(counts, axes)  seqlens = Cast<to=6>(last)",
        "shape = Shape(attention_mask)  length = Gather<axis=0>(shape, one)  total = Cast<to=6>(length)",
        "sum0 = Gather(table, input_ids)  x0 = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(sum0, gain)",
    ]
    for n in range(LAYERS):
        lines += [
            product(f"qkv{n}", f"x{n}", 2 * WIDTH),
            f"mixed{n}, present_key{n}, present_value{n} = com.microsoft.GroupQueryAttention"
            "<num_heads=4, kv_num_heads=2, scale=0.25, local_window_size=-1, softcap=0.0, do_rotary=1>"
            f'(qkv{n}, "", "", past_key{n}, past_value{n}, seqlens, total, cos, sin)',
            product(f"attended{n}", f"mixed{n}", WIDTH),
            norm(f"h{n}", f"middle{n}", f"sum{n}", f"attended{n}"),
            product(f"gate{n}", f"h{n}", 2 * WIDTH),
            product(f"up{n}", f"h{n}", 2 * WIDTH),
            f"open{n} = Sigmoid(gate{n})  silu{n} = Mul(gate{n}, open{n})  inner{n} = Mul(silu{n}, up{n})",
            product(f"down{n}", f"inner{n}", WIDTH, 2 * WIDTH),
            norm(f"x{n + 1}", f"sum{n + 1}", f"middle{n}", f"down{n}"),
        ]
    lines.append(product("logits", f"x{LAYERS}", WORDS))
    pasts = ", ".join(f"float[batch,2,past,16] past_{name}" for name in CACHES)
    presents = ", ".join(f"float[batch,2,?,16] present_{name}" for name in CACHES)
    inputs = f"int64[batch,tokens] input_ids, int64[batch,length] attention_mask, {pasts}"
    return parse(
        f"g ({inputs}) => (float[batch,tokens,{WORDS}] logits, {presents}) {{ {' '.join(lines)} }}", 21, **weights
    )


def test_one_compile_decodes_with_a_growing_past_and_with_a_buffer(monkeypatch):
    proto = decoder()
    model = compiled_once(proto, monkeypatch)
    for lengths, capacity in [([5], 0), ([7, 3], 0), ([2, 6], 12), ([300], 0)]:
        batch, ids = len(lengths), integers(WORDS, len(lengths), max(lengths), dtype=np.int64)
        mask = (np.arange(max(lengths)) < np.int64(lengths)[:, None]).astype(np.int64)
        caches = [np.zeros((batch, 2, capacity, 16), np.float32)] * len(CACHES)
        for _ in range(4):
            arguments = {"input_ids": ids, "attention_mask": mask}
            arguments |= {f"past_{name}": cache for name, cache in zip(CACHES, caches, strict=True)}
            logits, *caches = found = list(model.run(arguments).values())
            assert_close(found, by_onnxruntime(proto, arguments), 2e-4)
            ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert sum(rule in ("attention", "streamed") for rule in rules_of(model)) == LAYERS

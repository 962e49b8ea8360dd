"""Every case, by group. The batch is 1 outside the group `batch8`."""

from benchmarks.case import Case
from benchmarks.models import BuiltResNet, Exported, MiniLM, Reshaped
from benchmarks.operations import Conv, Matmul, TransposedConv, Trivial
from benchmarks.training import MatmulGradients

IMAGE = (1, 3, 224, 224)


def _exported(name: str, input_shape: tuple[int, ...]) -> Exported:
    return Exported(name, name, input_shape)


def _batch8(export: str, *shape: int) -> Reshaped:
    return Reshaped(f"{export}_batch8", export, (8, *shape))


GROUPS: dict[str, list[Case]] = {
    "ops": [
        Conv("conv7x7_3_64_224", 3, 64, kernel=7, image=(224, 224), stride=2),
        Conv("conv3x3_64_64_56", 64, 64, kernel=3, image=(56, 56)),
        Conv("conv3x3_256_256_14", 256, 256, kernel=3, image=(14, 14)),
        Conv("conv1x1_256_1024_14", 256, 1024, kernel=1, image=(14, 14)),
        Conv("conv3x3_512_512_64", 512, 512, kernel=3, image=(64, 64)),
        Conv("conv3x3_128_128_256", 128, 128, kernel=3, image=(256, 256)),
        Conv("prime3x3_67_131_28", 67, 131, kernel=3, image=(28, 28)),
        Conv("depthwise3x3_144_56", 144, 144, kernel=3, image=(56, 56), depthwise=True),
        Conv("conv3x3x3_32_64_28", 32, 64, kernel=3, image=(16, 28, 28)),
        TransposedConv("transposed2x2_256_64_64", 256, 64, kernel=2, image=(64, 64), stride=2),
        Matmul("matmul_1x4096x14336", 1, 4096, 14336),
        Matmul("matmul_128x4096x4096", 128, 4096, 4096),
        Matmul("matmul_197x768x3072", 197, 768, 3072),
    ],
    "resnet50": [BuiltResNet("resnet50", "resnet50", IMAGE)],
    "models": [
        Exported("resnet50_onnx", "resnet50", IMAGE),
        _exported("vit_base", IMAGE),
        _exported("whisper_encoder", (1, 80, 3000)),
        _exported("swin_tiny", IMAGE),
        _exported("nougat_encoder", (1, 3, 896, 672)),
        _exported("vae_decoder", (1, 4, 32, 32)),
        *(MiniLM(f"minilm_{length}", length) for length in (16, 128, 384)),
    ],
    # Other families, to show whether the compiler's rules reach beyond the models that they were developed on.
    "unseen": [
        _exported("mobilenet_v2", IMAGE),
        _exported("wav2vec2_base", (1, 4 * 16000)),  # four seconds of sound
        _exported("unet_3d", (1, 1, 32, 64, 64)),
    ],
    "matmul_bp": [MatmulGradients("matmul_bp_1024", 1024)],
    "batch8": [
        _batch8("resnet50", 3, 224, 224),
        _batch8("vit_base", 3, 224, 224),
        _batch8("whisper_encoder", 80, 3000),
        _batch8("swin_tiny", 3, 224, 224),
        # These two get smaller images, or one call would take up to a minute.
        _batch8("nougat_encoder", 3, 224, 224),
        _batch8("vae_decoder", 4, 8, 8),
        *(MiniLM(f"minilm_{length}_batch8", length, batch=8) for length in (16, 128, 384)),
        _batch8("mobilenet_v2", 3, 224, 224),
        _batch8("wav2vec2_base", 4 * 16000),
        _batch8("unet_3d", 1, 32, 64, 64),
    ],
    "call": [Trivial("trivial")],
}

CASES = {case.name: case for cases in GROUPS.values() for case in cases}

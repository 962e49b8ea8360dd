"""What the page calls each case."""

_TITLES = {
    "resnet50": "ResNet-50, ggml builder",
    "resnet50_onnx": "ResNet-50, ONNX",
    "vit_base": "ViT-base",
    "whisper_encoder": "whisper-tiny's encoder",
    "swin_tiny": "Swin-tiny",
    "nougat_encoder": "Nougat's encoder, 896x672",
    "vae_decoder": "VAE decoder, 256x256",
    "minilm_16": "MiniLM, 16 tokens",
    "minilm_128": "MiniLM, 128 tokens",
    "minilm_384": "MiniLM, 384 tokens",
    "mobilenet_v2": "MobileNetV2",
    "wav2vec2_base": "wav2vec2-base, 4 s",
    "unet_3d": "3-D U-Net",
    "conv7x7_3_64_224": "7x7 stride 2, 3 to 64, 224x224",
    "conv3x3_64_64_56": "3x3, 64 to 64, 56x56",
    "conv3x3_256_256_14": "3x3, 256 to 256, 14x14",
    "conv1x1_256_1024_14": "1x1, 256 to 1024, 14x14",
    "conv3x3_512_512_64": "3x3, 512 to 512, 64x64",
    "conv3x3_128_128_256": "3x3, 128 to 128, 256x256",
    "prime3x3_67_131_28": "3x3, 67 to 131, 28x28",
    "depthwise3x3_144_56": "Depthwise 3x3, 144, 56x56",
    "conv3x3x3_32_64_28": "3x3x3, 32 to 64, 16x28x28",
    "transposed2x2_256_64_64": "Transposed 2x2 stride 2, 256 to 64, 64x64",
    "matmul_1x4096x14336": "Matmul 1x4096x14336",
    "matmul_128x4096x4096": "Matmul 128x4096x4096",
    "matmul_197x768x3072": "Matmul 197x768x3072",
    "matmul_1024": "Matmul of two inputs, 1024 cubed",
    "matmul_bp_1024": "`matmul_bp`, 1024 cubed",
    "trivial": "A sum of two vectors of four",
}


def title(case: str) -> str:
    return _TITLES.get(case, case)

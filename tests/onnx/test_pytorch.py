"""Small networks, as each of PyTorch's exporters writes them, give PyTorch's results."""

import warnings

import pytest

import foldwise as fw
from tests.support import nmse, random

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="needs the `export` extra")


def transformer(torch):
    layer = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16), torch.nn.GELU())

    def forward(x):
        heads = layer(x).view(*x.shape[:2], 2, 8).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return (attended.cumsum(2) * torch.arange(x.shape[1])[:, None]).log_softmax(-1)

    return [layer], forward, [(2, 5, 16), (2, 9, 16)]


def decoder(torch):
    nn = torch.nn
    layers = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(8, 8, 3, stride=2, groups=2),
        nn.InstanceNorm2d(8, affine=True),
        nn.PixelShuffle(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.PReLU(2),
    )
    return [layers], layers.forward, [(1, 4, 5, 6), (1, 4, 7, 6)]


def shifted_windows(torch):
    linear = torch.nn.Linear(3, 3)

    def forward(x):
        batch, height, width, channels = x.shape
        shifted = torch.roll(torch.nn.functional.pad(x, (0, 0, 0, 2)), (-1, -1), (1, 2))
        windows = shifted.view(batch, height // 2, 2, (width + 2) // 2, 2, channels).permute(0, 1, 3, 2, 4, 5)
        mixed = linear(windows.reshape(-1, 4, channels))
        mixed[:, 1:3] = mixed[:, :2] * 2
        return torch.einsum("wic,wjc->wij", mixed, mixed).masked_fill(torch.eye(4) > 0, -100).topk(2).values

    return [linear], forward, [(1, 4, 4, 3), (1, 8, 4, 3)]


def recurrent(torch):
    lstm, gru = torch.nn.LSTM(4, 5, 2, bidirectional=True), torch.nn.GRU(10, 3)
    return [lstm, gru], lambda x: gru(lstm(x)[0])[0], [(3, 2, 4)]


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("network", [transformer, decoder, shifted_windows, recurrent])
def test_an_exported_network(torch, network, exporter, target, tmp_path):
    torch.manual_seed(0)
    layers, forward, shapes = network(torch)
    module = torch.nn.ModuleList(layers).eval()
    module.forward = forward
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if exporter == "dynamo":
        options = {"dynamic_shapes": [dict.fromkeys(varying, torch.export.Dim.AUTO)], "verbose": False}
    else:
        options = {"dynamic_axes": {"x": varying}, "opset_version": 17, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(shapes[0]),), tmp_path / "net.onnx", input_names=["x"], **options)

    model = fw.compile(tmp_path / "net.onnx", target)
    for shape in shapes:
        x = random(*shape)
        assert nmse(model(x), forward(torch.from_numpy(x)).detach().numpy()) < 1e-10

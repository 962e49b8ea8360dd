"""What cannot be imported is refused by name, with its place."""

import pytest

import foldwise as fw
from foldwise.frontends import onnx
from tests.onnx.support import parse


def test_one_message_names_every_missing_op_before_any_shape_is_bound():
    model = parse(
        """g (float[N,N] x, bool c) => (y) {
            [first] a = StringNormalizer(x)
            b = com.example.Fancy(a)
            [block] d = local.Block(b)
            [choice] y = If<then_branch = t () => (r) { [inner] r = StringNormalizer(d) },
                            else_branch = e () => (d) {}>(c)
        }
        <domain: "local", opset_import: ["": 18]> Block (p) => (q) { [count] q = TfIdfVectorizer(p) }"""
    )
    with pytest.raises(fw.UnsupportedError) as caught:
        onnx.load(model)
    assert str(caught.value).splitlines() == [
        "model: the model uses ops that are not supported:",
        "  StringNormalizer, at first, choice/inner",
        "  com.example.Fancy, at Fancy#1",
        "  TfIdfVectorizer, at block/count",
    ]


@pytest.mark.parametrize(
    ("opset", "text", "message"),
    [
        (99, "(float[2] x) => (y) { y = Relu(x) }", "opset 99 is not supported"),
        (6, "(float[2] x) => (y) { y = Add<broadcast = 1>(x, x) }", "Add of opset 6"),
        (18, "(float[2] x) => (y) { y = Gelu(x) }", "Gelu of opset 18"),
        (18, "(string[2] x) => (y) { y = Identity(x) }", "STRING of input 'x'"),
        (19, "(float[2] x) => (y) { b = Cast<to = 17>(x) y = Neg(b) }", "Neg of the element type float8_e4m3fn"),
        (18, "(seq(float[2]) x) => (y) { y = SequenceLength(x) }", "input 'x' is of sequence type"),
        (18, "(float[2] x) => (y) { y = SequenceConstruct(x) }", "output 'y' is a sequence"),
    ],
)
def test_unsupported(opset, text, message):
    with pytest.raises(fw.UnsupportedError, match=message):
        onnx.load(parse(f"g {text}", opset))


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("Relu(z)", fw.FormatError, "'z' is used, but no input"),
        ("Relu(y)", fw.FormatError, "depends on its own output"),
        ("Relu(x, x)", fw.FormatError, "takes the inputs"),
        ('Add(x, "")', fw.FormatError, "needs the input 'B'"),
        ("Relu<slope = 1>(x)", fw.FormatError, "no attribute 'slope'"),
        ("Softmax<axis = 1.5>(x)", fw.FormatError, "must be of type INT"),
        ("Concat(x, x)", fw.FormatError, "needs the attribute 'axis'"),
        ('Einsum<equation = "i,j">(x)', fw.FormatError, "not an Einsum equation"),
        ("Softmax<axis = 2>(x)", fw.ShapeError, r"f32\[2,3\] has no axis 2"),
        ("MatMul(x, x)", fw.ShapeError, r"equal K, but found f32\[2,3\] and f32\[2,3\]"),
        ("Reshape(x, five)", fw.ShapeError, "cannot reshape"),
        ("Gather(x, five)", fw.ShapeError, "indices from 5 to 5 do not fit axis 0"),
        ("Add(x, five)", fw.ShapeError, "f32.* i64"),
        ("Det(x)", fw.ShapeError, "needs square matrices"),
        ("RoiAlign(x, x, five)", fw.ShapeError, "needs images of rank 4"),
        ("Conv(x, x)", fw.ShapeError, "a window over 0 axes"),
    ],
)
def test_an_invalid_node_is_named(node, error, message):
    with pytest.raises(error, match=f"^model:culprit: .*{message}"):
        onnx.load(parse(f"g (float[2,3] x) => (y) <int64[1] five = {{5}}> {{ [culprit] y = {node} }}"))


def test_a_source_of_another_type():
    with pytest.raises(fw.ArgumentError, match="a path or a ModelProto, but found bytes"):
        onnx.load(b"\x08\x07")

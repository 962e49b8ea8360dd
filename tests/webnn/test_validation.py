"""What the builder refuses, and what it then says."""

import itertools
import re

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import webnn

IMAGE, FILTER = (1, 4, 5, 5), (4, 4, 3, 3)
LARGEST = 2**31 - 1

# An operator, its arguments and options, and part of the error. A tuple is an input's shape, with any type first.
REFUSED = [
    ("conv2d", [IMAGE, FILTER], {"dilations": [3, 1]}, "(3 - 1) * 3 + 1 = 7, but the padded height is only 0 + 5 + 0"),
    ("conv2d", [IMAGE, FILTER], {"padding": [0, 0, LARGEST, 1]}, f"width would be {LARGEST} + 5 + 1 = 2147483653"),
    ("conv2d", [IMAGE, FILTER], {"padding": [2**15] * 4}, "1 * 4 * 65539 * 65539 = 17181442084 elements"),
    ("conv2d", [IMAGE, FILTER], {"input_layout": "nhwc"}, "f32[1,4,5,5] as nhwc, has 5 channels"),
    ("conv2d", [IMAGE, (3, 2, 3, 3)], {"groups": 2}, "3 output channel(s) do not make 2 equal groups"),
    ("conv2d", [IMAGE, FILTER], {"strides": [1, 0]}, "strides[1] must be a whole number from 1"),
    ("conv2d", [IMAGE, FILTER], {"filter_layout": "iohw"}, "'oihw', 'hwio', 'ohwi' or 'ihwo', but is 'iohw'"),
    ("conv2d", [IMAGE, FILTER], {"bias": (3,)}, "bias must be f32[4], but is f32[3]"),
    ("conv2d", [IMAGE, FILTER], {"stride": [1, 1]}, "it takes (input, filter, padding=, strides="),
    ("conv_transpose2d", [IMAGE, FILTER], {"padding": [4, 3, 0, 0]}, "(5 - 1) * 1 + 3 - 4 - 3 + 0 = 0"),
    ("conv_transpose2d", [IMAGE, FILTER], {"strides": [2**30, 1]}, "(5 - 1) * 1073741824 + 3 - 0 - 0 + 0 = 4294967299"),
    ("conv_transpose2d", [IMAGE, FILTER], {"output_padding": [0, 1]}, "must be less than its stride of 1"),
    ("conv_transpose2d", [IMAGE, FILTER], {"strides": [2, 2], "output_sizes": [13, 11]}, "= 11 to 11 + 2 - 1 = 12"),
    ("max_pool2d", [IMAGE], {"window_dimensions": [6, 1]}, "the padded height is only 0 + 5 + 0 = 5"),
    (
        "average_pool2d",
        [IMAGE],
        {"window_dimensions": [2, 2], "strides": [2, 2], "output_sizes": [2, 3]},
        "round down to [2, 2] or up to [3, 3]",
    ),
    ("l2_pool2d", [(4, 5, 5)], {}, "input must have rank 4"),
    ("resample2d", [IMAGE], {"scales": [0.1, 1]}, "5 * 0.1 = 0.5"),
    ("resample2d", [IMAGE], {"axes": [2, 2]}, "name an axis twice"),
    ("reduce_sum", [IMAGE], {"axes": [1, 1]}, "name an axis twice"),
    ("reduce_mean", [("int32", 3)], {}, "but is i32[3]"),
    ("arg_max", [IMAGE, -1], {}, "WebNN has no negative axes"),
    ("arg_min", [IMAGE, 0], {"output_data_type": "uint8"}, "int32 or int64, but is uint8"),
    ("softmax", [(3,), 1], {}, "f32[3] has no axis 1"),
    ("add", [(2, 3), (2,)], {}, "cannot broadcast [2, 3] and [2]"),
    ("add", [(2,), ("float16", 2)], {}, "must be float32, but is f16[2]"),
    ("add", [(2,), 1.0], {}, "builder.constant(...)"),
    ("mul", [(2**16, 1), (2**15,)], {}, "65536 * 32768 = 2147483648 elements"),
    ("neg", [("uint8", 2)], {}, "but is u8[2]"),
    ("logical_not", [(2,)], {}, "a must be uint8"),
    ("cast", [(2,), "int4"], {}, "but is int4"),
    ("clamp", [(2,)], {"min_value": 2, "max_value": 1}, "more than the max_value"),
    ("elu", [(2,)], {"alpha": np.inf}, "alpha must be a finite number"),
    ("matmul", [(3,), (3, 2)], {}, "rank 2 or more"),
    ("gemm", [(2, 3), (3, 4)], {"a_transpose": True}, "f32[2,3] transposed, has 2 columns"),
    ("gemm", [(2, 3), (3, 1)], {"c": (2, 4)}, "cannot broadcast f32[2,4] to [2, 1]"),
    ("reshape", [(2, 3), [4]], {}, "has 6 elements"),
    ("reshape", [(2, 3), [-1]], {}, "new_shape[0] must be a whole number"),
    ("expand", [(2, 3), [3]], {}, "cannot broadcast"),
    ("transpose", [(2, 3)], {"permutation": [0, 0]}, "each of the 2 axes"),
    ("slice", [(4,), [2], [3]], {}, "2 + 3 = 5 is past the end"),
    ("split", [(5,), 2], {}, "does not make 2 equal parts"),
    ("split", [(5,), [2, 2]], {}, "add up to 4"),
    ("split", [(8193,), 8193], {}, "1 to 8192 operands"),
    ("concat", [[], 0], {}, "1 to 8192 operands"),
    ("concat", [[(2, 3), (3, 3)], 1], {}, "needs all else equal"),
    ("pad", [(3,), [3], [0]], {"mode": "reflection"}, "3 - 1 elements at most"),
    ("tile", [(3,), [0]], {}, "repetitions[0] must be a whole number from 1"),
    ("triangular", [(3,)], {}, "rank 2 or more"),
    ("triangular", [(3, 3)], {"upper": "no"}, "upper must be True or False"),
    ("gather", [(3,), (2,)], {}, "indices must be int32, uint32 or int64"),
    ("gather_elements", [(3, 4), ("int32", 2, 3)], {}, "on every axis but 0"),
    ("gather_nd", [(3,), ("int32", 1, 2)], {}, "only 1 axes to index"),
    ("scatter_nd", [(3, 4), ("int32", 2, 1), (2, 3)], {}, "need updates of type f32[2,4]"),
    ("quantize_linear", [(6,), (4,), ("int8", 4)], {}, "must divide that of the input"),
    ("layer_normalization", [(2, 3, 4)], {"scale": (4,)}, "scale must be f32[3,4]"),
    ("gru", [(2, 1, 3), (1, 6, 3), (1, 6, 2), 3, 2], {}, "steps is 3, but the input, f32[2,1,3], has 2"),
    ("lstm", [(2, 1, 3), (1, 8, 3), (1, 8, 2), 2, 2], {"direction": "both"}, "weight must be f32[2,8,3]"),
    ("gru_cell", [(1, 3), (6, 3), (6, 2), None, 2], {}, "hidden_state must be an Operand"),
    ("lstm_cell", [(1, 3), (8, 3), (8, 2), (1, 2), None, 2], {}, "cell_state must be an Operand"),
]


@pytest.fixture
def b():
    return webnn.GraphBuilder()


@pytest.mark.parametrize(("operator", "arguments", "options", "message"), REFUSED, ids=[row[0] for row in REFUSED])
def test_an_error_names_the_line_the_operator_and_the_cause(b, operator, arguments, options, message):
    names = map(str, itertools.count())

    def declared(value):
        match value:
            case tuple([str(dtype), *shape]):
                return b.input(next(names), shape, dtype)
            case tuple():
                return b.input(next(names), value)
            case list():
                return [declared(item) for item in value]
        return value

    with pytest.raises(fw.Error, match=rf"(?s)^test_validation.py:\d+: {operator}: .*{re.escape(message)}"):
        getattr(b, operator)(*declared(arguments), **{name: declared(value) for name, value in options.items()})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b, x: b.input("x", [1]), "already has an input named 'x'"),
        (lambda b, x: b.input("", [1]), "not empty"),
        (lambda b, x: b.input("y", [2, 0]), "every size must be from 1"),
        (lambda b, x: b.input("y", [2**16, 2**15]), "the limit is 2147483647"),
        (lambda b, x: b.input("y", [1], "int16"), "but is int16"),
        (lambda b, x: b.constant([]), "every size must be from 1"),
        (lambda b, x: b.constant([[1], [2, 3]]), "an array of numbers"),
        (lambda b, x: b.constant([1, 2**40]), "int32 cannot hold the value 1099511627776"),
        (lambda b, x: b.constant([0.5], "int8"), "int8 cannot hold the value 0.5"),
        (lambda b, x: b.build({}), "at least one output"),
        (lambda b, x: b.build([b.relu(x)]), "a dict from names to operands"),
        (lambda b, x: b.build({"y": x}), "is an input or a constant"),
        (lambda b, x: webnn.GraphBuilder().relu(x), "made by another GraphBuilder"),
        (lambda b, x: webnn.GraphBuilder().concat([x], 0), "made by another GraphBuilder"),
        (lambda b, x: webnn.GraphBuilder().build({"y": b.relu(x)}), "made by another GraphBuilder"),
        (lambda b, x: b.softmax(x, 5, label="head"), r"softmax \[head\]: "),
    ],
)
def test_misuse_of_the_builder(b, misuse, message):
    with pytest.raises(fw.Error, match=message):
        misuse(b, b.input("x", [2]))


@pytest.mark.parametrize(
    ("values", "dtype", "want"),
    [
        (1.5, None, np.float32(1.5)),
        ([1, 2], None, np.array([1, 2], np.int32)),
        ([True], None, np.array([1], np.uint8)),
        (np.array([2**40]), None, np.array([2**40])),
        (300, "int8", np.int8(127)),
        (-1.5, "int32", np.int32(-1)),
        (2**64 - 1, "uint64", np.uint64(2**64 - 1)),
        (1e6, "float16", np.float16(np.inf)),
    ],
)
def test_a_constants_type_and_value(b, values, dtype, want):
    model = fw.compile(b.build({"y": b.identity(b.constant(values, dtype))}), target="reference")
    np.testing.assert_array_equal(model(), want, strict=True)


def test_a_graph_has_the_inputs_that_it_needs_in_their_order(b):
    first, _, last = (b.input(name, [2]) for name in ("first", "unused", "last"))
    assert list(b.build({"y": b.sub(last, first)}).inputs) == ["first", "last"]


def test_the_specifications_spellings_name_the_same_methods(b):
    assert (b.isNaN, b.l2Pool2d, b.gatherND) == (b.is_nan, b.l2_pool2d, b.gather_nd)
    assert not hasattr(b, "conv3d")

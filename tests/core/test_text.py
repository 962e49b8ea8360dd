"""IR text as users store and edit it."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import text

VERSION_1 = """foldwise-ir 1
input "x" = %0 : f32[1,1,1,2,2]
state "total" = %1 -> %5 : f32[2,2]
output "y" = %6 : f32[4]
%0 = input {name="x"} : f32[2,2] @ "model.py:3"
%1 = state {name="total"} : f32[2,2]
# A comment.
%2 = constant {values=(1.0,2.0,3.0,-inf)} : f32[2,2]
%3 = transpose(%2) {axes=(1,0)} : f32[2,2]
%4 = max(%0, %3) : f32[2,2]
%5 = add(%1, %4) : f32[2,2]
%6 = pad(%5) {axis=0, before=0, after=0, value=0.0} : f32[2,2]
"""


@pytest.mark.parametrize(
    "text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", " \r\n")], ids=["clean", "from Notepad"]
)
def test_version_1_opens(text, tmp_path, target):
    (tmp_path / "model.fwir").write_bytes(text.encode())
    model = fw.compile(tmp_path / "model.fwir", target)
    model(np.zeros((2, 2)))
    np.testing.assert_array_equal(model(np.zeros((2, 2))), [2, 6, 4, 0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("foldwise-ir 1", "foldwise-ir 2", "version 2, and this release reads version 1"),
        ("max(%0, %3)", "max(%0, %9)", r"fwir:10: %9 is used, but no earlier line defines it"),
        ("max(%0, %3)", "maximum(%0, %3)", "there is no op 'maximum'"),
        ("axes=(1,0)", "axes=(1,1)", "must name each of the 2 axes"),
        ("axes=(1,0)", "axes=print(1)", "fwir:9"),
        ("%4) : f32[2,2]", "%4) : f32[4]", r"declared as f32\[4\], but add gives f32\[2,2\]"),
        ("values=(1.0,2.0,3.0,-inf)", 'name="w"', "no weights file beside it"),
    ],
)
def test_faults_are_named(old, new, message, tmp_path):
    (tmp_path / "model.fwir").write_text(VERSION_1.replace(old, new))
    with pytest.raises(fw.FormatError, match=message):
        fw.compile(tmp_path / "model.fwir")


def test_a_huge_whole_number_is_a_float_of_any_type():
    for dtype in ("bf16", "f32"):
        source = f'foldwise-ir 1\noutput "y" = %0 : {dtype}[1]\n%0 = constant {{values=({2**63},)}} : {dtype}[1]'
        assert float(fw.compile(text.parse(source), "reference")()[0]) == 2.0**63


def test_a_conv_of_no_groups_is_refused():
    image = "image=(4,), kernel=(1,), strides=(1,), dilations=(1,), padding=((0,0),)"
    lines = ['%0 = input {name="x"} : f32[1,4,0]', '%1 = input {name="w"} : f32[0,1,1]']
    with pytest.raises(fw.FormatError, match="do not fit"):
        text.parse("\n".join(["foldwise-ir 1", *lines, f"%2 = conv(%0, %1) {{{image}}} : f32[1,4,0]"]))

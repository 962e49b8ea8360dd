"""The node tests of ONNX that do not pass, by reason."""

import re
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Refusal:
    reason: str
    names: str  # matches the start of a case's name, after "test_"
    message: str  # is found in the error


_MISSING_OP = "ops that are not supported"

REFUSALS = [
    Refusal(
        "the 8-bit type that is only an exponent",
        r"cast_e8m0",
        r"element type FLOAT8E8M0",
    ),
    Refusal(
        "strings and encoded images",
        r"equal_string|image_decoder|regex_|string_|strnormalizer|tfidf",
        f"{_MISSING_OP}|element type STRING",
    ),
    Refusal(
        "sequences and optionals as a model's inputs or outputs",
        r"(identity|if)_(opt|seq)|loop1[36]_seq|sequence_|split_to_sequence"
        r"|optional_get_element_(optional|sequence)|optional_has_element_(empty_optional|optional|tensor)_input",
        "only tensors are supported",
    ),
    Refusal(
        "domains other than the standard one",
        r"adagrad|adam|ai_onnx_ml_(label_encoder|tree_ensemble)|(nesterov_)?momentum",
        r"ai\.onnx\.(ml|preview)",
    ),
    Refusal("dropout in training", r"training_dropout(?!_zero_ratio)", "is random"),
]


def refusal_for(name):
    return next((each for each in REFUSALS if re.match(each.names, name.removeprefix("test_"))), None)


def _inverse_dft(x):
    signal = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return np.stack([signal.real, signal.imag], axis=-1).astype(x.dtype)


# These expect the rounding error of one f32 FFT: 1.9e-7, within 1e-7, where the result is 0. They are held to the
# exact result instead, at the same tolerance, and are not counted as passes.
NOISY_EXPECTATIONS = {"test_dft_inverse": _inverse_dft, "test_dft_inverse_opset19": _inverse_dft}

# These expect one draw of NumPy's generator, which ONNX does not ask of a runtime. They are held to its type and shape.
RANDOM = re.compile("test_bernoulli")

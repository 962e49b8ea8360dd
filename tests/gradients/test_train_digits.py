import importlib

import pytest


@pytest.mark.external
def test_the_compiled_training_step_learns_digits():
    pytest.importorskip("sklearn", reason="needs scikit-learn, for its digits")
    assert importlib.import_module("examples.train_digits").held_out_accuracy(target="cpu") >= 0.97

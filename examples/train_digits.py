"""Trains a small CNN on scikit-learn's 8x8 digits. Loss, gradients and the update are one compiled graph.

python examples/train_digits.py [--target cpu] [--epochs 15]
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import foldwise as fw
from foldwise.frontends import webnn

BATCH, CLASSES = 32, 10
LEARNING_RATE, MOMENTUM = 0.05, 0.9
SHAPES = {
    "conv1": (16, 1, 3, 3),
    "conv1.bias": (16,),
    "conv2": (32, 16, 3, 3),
    "conv2.bias": (32,),
    "dense": (CLASSES, 32 * 4 * 4),
    "dense.bias": (CLASSES,),
}

Arrays = dict[str, np.ndarray]


def network(b: webnn.GraphBuilder, images: webnn.Operand, weights: dict[str, webnn.Operand]) -> webnn.Operand:
    """From `[batch, 1, 8, 8]` to a score for each class."""
    x = images
    for layer in ("conv1", "conv2"):
        x = b.relu(b.conv2d(x, weights[layer], bias=weights[f"{layer}.bias"], padding=[1, 1, 1, 1]))
    x = b.max_pool2d(x, window_dimensions=[2, 2], strides=[2, 2])
    features = b.reshape(x, [x.shape[0], math.prod(x.shape[1:])])
    return b.gemm(features, weights["dense"], c=weights["dense.bias"], b_transpose=True)


def cross_entropy(b: webnn.GraphBuilder, scores: webnn.Operand, labels: webnn.Operand) -> webnn.Operand:
    right = b.gather_elements(scores, b.reshape(labels, [BATCH, 1]), axis=1)
    return b.reduce_mean(b.sub(b.reduce_log_sum_exp(scores, axes=[1], keep_dimensions=True), right))


def training_step() -> fw.Graph:
    """One step of SGD with momentum. Each weight and velocity is an input, and an output named "next NAME"."""
    b = webnn.GraphBuilder()
    images, labels = b.input("images", [BATCH, 1, 8, 8]), b.input("labels", [BATCH], "int32")
    rate = b.input("rate", [])
    weights = {name: b.input(name, shape) for name, shape in SHAPES.items()}
    loss = cross_entropy(b, network(b, images, weights), labels)

    outputs = {"loss": loss}
    for (name, weight), gradient in zip(weights.items(), fw.grad(loss, list(weights.values())), strict=True):
        velocity = b.add(b.linear(b.input(f"{name}.velocity", weight.shape), alpha=MOMENTUM), gradient)
        outputs[f"next {name}.velocity"] = velocity
        outputs[f"next {name}"] = b.sub(weight, b.mul(rate, velocity))
    return b.build(outputs)


def initial_weights(generator: np.random.Generator) -> Arrays:
    def initial(shape: tuple[int, ...]) -> np.ndarray:
        return generator.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape) if len(shape) > 1 else np.zeros(shape)

    return {name: initial(shape) for name, shape in SHAPES.items()}


def train(images: np.ndarray, labels: np.ndarray, epochs: int, target: str) -> Arrays:
    step = fw.compile(training_step(), target=target)
    generator = np.random.default_rng(0)
    state = initial_weights(generator) | {f"{name}.velocity": np.zeros(shape) for name, shape in SHAPES.items()}
    for epoch in range(epochs):
        rate, losses = LEARNING_RATE * (1 - epoch / epochs), []
        for batch in generator.choice(len(images), (len(images) // BATCH, BATCH), replace=False):
            results = step.run({"images": images[batch], "labels": labels[batch], "rate": rate, **state})
            state = {name: results[f"next {name}"] for name in state}
            losses.append(results["loss"])
        print(f"epoch {epoch + 1:2}: loss {np.mean(losses):.4f}")
    return {name: state[name] for name in SHAPES}


def classify(weights: Arrays, images: np.ndarray, target: str) -> np.ndarray:
    b = webnn.GraphBuilder()
    scores = network(b, b.input("images", images.shape), {name: b.constant(each) for name, each in weights.items()})
    return fw.compile(b.arg_max(scores, 1), target=target)(images)


def held_out_accuracy(epochs: int = 15, target: str = "cpu") -> float:
    """Train on three quarters of the digits, and classify the rest."""
    digits = load_digits()
    images = (digits.images[:, np.newaxis] / 16).astype(np.float32)
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, digits.target, random_state=0)
    weights = train(seen, seen_labels, epochs, target)
    return float(np.mean(classify(weights, unseen, target) == unseen_labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, but is {options.epochs}")
    print(f"held-out accuracy: {held_out_accuracy(options.epochs, options.target):.1%}")

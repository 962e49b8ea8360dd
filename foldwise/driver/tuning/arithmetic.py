"""Chooses each layer's arithmetic for the fastest model within an error. `docs/tuning.md` has the steps."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, stdev

import numpy as np

from foldwise.compiler import forks, ops
from foldwise.compiler.ir import DType, Graph, Node
from foldwise.compiler.narrowing.arithmetics import ARITHMETICS
from foldwise.compiler.narrowing.layers import Layer, layers_of, with_layers
from foldwise.compiler.narrowing.statistics import Fit, observer
from foldwise.compiler.stages import optimise
from foldwise.driver.tuning.knapsack import Option, fastest_within
from foldwise.driver.tuning.workbench import Version, Workbench, nmse
from foldwise.schedules.tuning.report import ChosenArithmetic, TunedLayer

_AS_IT_IS = "unchanged"
_MARGIN = 0.7  # of the error that is allowed, since fresh inputs may fare worse than any sample
_LEAST_GAIN = 0.95  # of a layer's time, below which noise would choose
_MOST_ATTEMPTS = 6
_TIMED_BY, _PROBED_BY, _CHOSEN_BY = 0.45, 0.7, 0.9  # shares of the budget
_MOST_PROBED_CALLS = 4
_GATES = "narrowed layers"

Choices = Mapping[Layer, str]
Options = dict[Layer, dict[str, Option]]


class Chooser:
    def __init__(self, bench: Workbench, untuned: Version, max_error: float) -> None:
        self._bench, self._untuned, self._max_error = bench, untuned, max_error
        self._fitted = len(bench.calls) - math.ceil(len(bench.calls) / 3)
        """How many calls it fits to. The later ones only check."""
        self._expected = bench.runner(untuned)(bench.calls)
        self._is_hurried = False
        with forks.delayed():
            fused = optimise(untuned.graph, exact=bench.backend.precision == "exact", skip=["fuse-attention"])
        self._graph = _with_places_apart(fused)
        self._fits = self._observe(layers_of(self._graph))
        self._noises = {layer: self._noises_of(layer, fit) for layer, fit in self._fits.items()}
        self._result = cache(lambda layer, name: ARITHMETICS[name].apply(layer, self._fits[layer]))

    def choose(self) -> tuple[Version, ChosenArithmetic]:
        bench, seconds = self._bench, self._time_options()
        options = self._with_errors(seconds)
        version, choices, errors = self._fastest(options)
        before = after = 1.0
        if version is not self._untuned:
            bench.show("timing the narrowed model")
            before, after = map(sum, bench.profile(self._untuned, version))
        if after >= before:
            version, choices, errors, after = self._untuned, {}, [0.0] * len(errors), before

        chosen = {layer: choices.get(layer, _AS_IT_IS) for layer in options}
        total = sum(options[layer][name].error for layer, name in chosen.items()) or 1
        layers = []
        for layer, name in chosen.items():
            old, new = options[layer][_AS_IT_IS], options[layer][name]
            title = f"{layer.node.op.mnemonic} {'x'.join(map(str, layer.node.operands[1].shape[1:]))}"
            layers.append(TunedLayer(layer.node.loc, title, name, old.seconds, new.seconds, new.error / total))
        fitted, checked = errors[: self._fitted], errors[self._fitted :]
        return version, ChosenArithmetic(layers, before / after, self._max_error, fitted, checked, self._is_hurried)

    def _has_time(self, share: float) -> bool:
        has_time = self._bench.budget.elapsed < share * self._bench.budget.seconds
        self._is_hurried |= not has_time
        return has_time

    def _observe(self, layers: Sequence[Layer]) -> dict[Layer, Fit]:
        """A layer with anything that is not finite stays as it is."""
        self._bench.show("watching the layers' inputs")
        sharing: defaultdict[Node, list[Layer]] = defaultdict(list)
        for layer in (each for each in layers if np.isfinite(each.weights()).all()):
            sharing[layer.x].append(layer)
        if not sharing:
            return {}
        run = self._bench.runner(self._bench.build(observer(self._graph, sharing)))
        seen = map(np.concatenate, zip(*run(self._bench.calls[: self._fitted]), strict=True))
        fits: dict[Layer, Fit] = {}
        for group, rows in zip(sharing.values(), seen, strict=False):
            fits |= dict.fromkeys(group, Fit.of(group, rows)) if np.isfinite(rows).all() else {}
        return {layer: fits[layer] for layer in layers if layer in fits}

    def _noises_of(self, layer: Layer, fit: Fit) -> dict[str, float]:
        miniature = layer.miniature(fit.rows, layer.weights())
        suitable = (name for name in self._bench.backend.arithmetics if ARITHMETICS[name].suits(layer))
        noises = {name: ARITHMETICS[name].noise(miniature, fit) for name in suitable}
        return {name: noise for name, noise in noises.items() if math.isfinite(noise)}

    def _narrowed(self, choices: Choices) -> Graph:
        return with_layers(self._graph, {each: partial(self._result, each, name) for each, name in choices.items()})

    def _time_options(self) -> dict[Layer, dict[str, float]]:
        """The seconds of each layer as it is, and in each arithmetic that pays, from a whole model in each."""
        bench, versions = self._bench, {_AS_IT_IS: self._bench.build(self._graph)}
        for name in bench.backend.arithmetics:
            choices = {layer: name for layer, noises in self._noises.items() if name in noises}
            if choices and self._has_time(_TIMED_BY if len(versions) > 1 else 1):
                bench.show(f"compiling in {name}")
                versions[name] = bench.build(self._narrowed(choices))
        bench.show("timing each arithmetic")
        seconds: dict[Layer, dict[str, float]] = {layer: {} for layer in self._fits}
        for (name, version), profile in zip(versions.items(), bench.profile(*versions.values()), strict=True):
            by_place = _by_place(version, profile)
            for layer, known in seconds.items():
                taken = by_place[layer.node.loc]
                if name == _AS_IT_IS or (name in self._noises[layer] and taken < _LEAST_GAIN * known[_AS_IT_IS]):
                    known[name] = taken
        return seconds

    def _with_errors(self, seconds: Mapping[Layer, Mapping[str, float]]) -> Options:
        """A layer's errors at the outputs are taken to be in proportion to its own. One of them is measured."""
        probed = {}
        for layer, known in seconds.items():
            if paying := [name for name in self._noises[layer] if name in known]:
                probed[layer] = paying[0]
        errors, options = self._probe(probed) if probed else {}, Options()
        for layer, known in seconds.items():
            noises = {_AS_IT_IS: 0.0, **self._noises[layer]}
            reach = errors[layer] / (noises[probed[layer]] or 1) if layer in probed else 0
            usable = known if math.isfinite(reach) else {_AS_IT_IS: known[_AS_IT_IS]}
            options[layer] = {
                name: Option(each, noises[name] and reach * noises[name]) for name, each in usable.items()
            }
        return options

    def _probe(self, choices: Choices) -> dict[Layer, float]:
        """The outputs' error if each layer alone is narrowed. If time is short, neighbours share one measurement."""
        bench, layers = self._bench, list(choices)
        bench.show("measuring each layer's error")
        run = bench.runner(bench.build(self._gated(choices)))

        def error_of(numbers: Sequence[int], calls: int) -> float:
            gates = np.isin(np.arange(len(layers)), numbers)
            return fmean(map(nmse, run([{**call, _GATES: gates} for call in bench.calls[:calls]]), self._expected))

        start = time.monotonic()
        error_of([], 1)
        runs = int((_PROBED_BY * bench.budget.seconds - bench.budget.elapsed) / (time.monotonic() - start))
        calls = min(max(runs // len(layers), 1), _MOST_PROBED_CALLS, self._fitted)
        errors: dict[Layer, float] = {}
        for group in np.array_split(np.arange(len(layers)), min(max(runs, 1), len(layers))):
            error = error_of(group.tolist(), calls) or math.inf  # with none at all, the samples do not show it
            errors |= {layers[number]: error / len(group) for number in group}
        return errors

    def _gated(self, choices: Choices) -> Graph:
        """It computes each layer both ways, and a further input says which result goes on."""
        graph, gates = self._graph, ops.input(_GATES, (len(choices),), DType.bool)
        signature = replace(graph.signature, inputs={**graph.signature.inputs, _GATES: gates.type})
        sources = [*graph.inputs.values(), gates, *graph.states.values()]

        def either(number: int, layer: Layer) -> Node:
            exact = layer.node.op(*layer.node.operands)
            return ops.select(ops.narrow(gates, 0, number, 1), self._result(layer, choices[layer]), exact)

        graph = Graph(graph.outputs, sources, graph.updates, signature).starting_from(graph.starts)
        return with_layers(graph, {layer: partial(either, number, layer) for number, layer in enumerate(choices)})

    def _fastest(self, options: Options) -> tuple[Version, Choices, list[float]]:
        """Errors do not quite add up, so each attempt corrects the allowance by what it has measured."""
        bench, target = self._bench, _MARGIN * self._max_error
        best: tuple[Version, Choices, list[float]] = self._untuned, {}, [0.0] * len(bench.calls)
        allowance, most_saved, tried = target, 0.0, list[Choices]([{}])
        for attempt in range(_MOST_ATTEMPTS):
            choices = {x: name for x, name in fastest_within(options, allowance).items() if name != _AS_IT_IS}
            saved = sum(options[x][_AS_IT_IS].seconds - options[x][name].seconds for x, name in choices.items())
            if choices in tried or saved < 1.01 * most_saved or (most_saved and not self._has_time(_CHOSEN_BY)):
                break
            bench.show(f"checking {len(choices)} narrowed layers")
            tried.append(choices)
            version = bench.build(self._narrowed(choices))
            errors = list(map(nmse, bench.runner(version)(bench.calls), self._expected))
            worst = max(*errors, fmean(errors) + 2 * stdev(errors)) if math.isfinite(sum(errors)) else math.inf
            if worst <= target:
                best, most_saved = (version, choices, errors), saved
            caution = 0.95 if most_saved else 0.9 / 2**attempt
            predicted = sum(options[layer][name].error for layer, name in choices.items())
            allowance = caution * predicted * target / max(worst, 1e-30)
        return best


def _with_places_apart(graph: Graph) -> Graph:
    """Each layer has a location of its own, by which its kernels are known."""
    layers = layers_of(graph)
    uses, places = Counter(layer.node.loc for layer in layers), {}
    for number, layer in enumerate(layers, 1):
        place = layer.node.loc
        places[layer] = place if place and uses[place] == 1 else f"{place} layer {number}".lstrip()
    return with_layers(graph, {each: partial(each.node.op, *each.node.operands) for each in layers}, places)


def _by_place(version: Version, profile: Sequence[float]) -> defaultdict[str, float]:
    """A product's kernel counts for its location, and any other if all that it computes has one."""
    seconds = defaultdict[str, float](float)
    for step, each in zip(version.program.steps, profile, strict=True):
        products = {node.loc for node in step.nodes if isinstance(node.op, ops.Matmul | ops.Conv)}
        if len(places := products or {node.loc for node in step.nodes}) == 1:
            seconds[places.pop()] += each
    return seconds

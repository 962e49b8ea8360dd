"""A script as text: a line of JSON for each command, and then the IR text of each graph."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar, get_args

import ml_dtypes

from foldwise.compiler.errors import FormatError
from foldwise.compiler.ir import DType, Graph, Signature, TensorType, Values, as_shape
from foldwise.compiler.ir.script import CONDITION, SIZES, Invoke, Measure, Routine, Script, Verb, parts_of
from foldwise.compiler.ir.sizes import Symbol, in_order, symbols_of
from foldwise.compiler.text.parser import check_length, parse
from foldwise.compiler.text.printer import Printer
from foldwise.compiler.text.sizes import size_as_json, sizes_from_json

P = TypeVar("P", bound=Any)

_HEADER = "foldwise-script 1"
_GRAPH = re.compile(r"^(?=\s*foldwise-ir\b)", re.MULTILINE)


class RoutinePrinter:
    """Its graphs share their weights' names."""

    def __init__(self, routine: Routine) -> None:
        self._routine, self._printers = routine, list[Printer]()
        for graph in parts_of(routine):
            self._printers.append(Printer(graph, next(iter(self._printers), None)))
        self.weights = self._printers[0].weights
        self.missing = {name for each in self._printers for name in each.missing}

    def text(self) -> str:
        return joined(self._routine, [each.text() for each in self._printers])


def joined(routine: Routine, texts: Sequence[str]) -> str:
    """With those texts for its graphs."""
    if not isinstance(routine, Script):
        return texts[0]
    fields = encode_script(routine)
    lines = [json.dumps(each) for each in ({**fields, "commands": []}, *fields["commands"])]
    return "\n".join([_HEADER, *lines, *(f"\n# graph {number}\n{text}" for number, text in enumerate(texts))])


def parse_routine(text: str, weights: Mapping[str, Values] | None = None, origin: str = "IR text") -> Routine:
    check_length(len(text), origin)
    head = _GRAPH.split(text, 1)[0]
    lines = [line.strip() for line in head.splitlines() if line.strip()[:1] not in ("", "#")]
    if lines[:1] != [_HEADER]:
        return parse(text, weights, origin)
    texts = [each for each in _GRAPH.split(text)[1:] if each.strip()]
    graphs: Iterator[Graph] = (parse(each, weights, f"{origin}, graph {number}") for number, each in enumerate(texts))
    try:
        fields, *commands = map(json.loads, lines[1:])
        return decode_script({**fields, "commands": commands}, graphs.__next__)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SyntaxError, StopIteration) as error:
        raise FormatError(f"the script's commands cannot be read: {error!r:.200}", location=origin) from None


def encode_script(script: Script[P]) -> dict[str, Any]:
    """Each part is `null`."""

    def types(each: Mapping[str, TensorType]) -> dict[str, Any]:
        return {name: [each.dtype.name, each.shape] for name, each in each.items()}

    def signature(each: Signature) -> list[Any]:
        by_name = types(each.inputs), types(each.outputs), each.positions
        return [*(list(named.items()) for named in by_name), each.margins]

    def command(each: Invoke[P] | Measure) -> list[Any]:
        if isinstance(each, Measure):
            return ["measure", signature(each.values)]
        routines = [encode_script(routine) if isinstance(routine, Script) else None for routine in each.routines]
        return [each.verb, dict(each.operands), each.sizes, types(each.results), each.location, routines]

    symbols: set[Symbol] = set()

    def size(each: Any) -> Any:
        symbols.update(symbols_of(each))
        return size_as_json(each)

    fields = {"signature": signature(script.signature), "commands": list(map(command, script.commands))}
    fields = json.loads(json.dumps(fields, default=size))
    named = {"outputs": dict(script.outputs), "seen_as": dict(script.seen_as), "reason": script.reason}
    return {"sizes": list(map(asdict, in_order(symbols))), **named, **fields}


def decode_script(fields: Mapping[str, Any], next_part: Callable[[], P]) -> Script[P]:
    """Each part has a `signature`. Commands that could not be followed are a `ValueError`."""
    symbols = [Symbol(**each) for each in fields["sizes"]]

    def types(each: Any) -> dict[str, TensorType]:
        return {name: TensorType(DType[dtype], sizes_from_json(shape, symbols)) for name, (dtype, shape) in each}

    def signature(inputs: Any, outputs: Any, positions: Any, margins: Any) -> Signature:
        moved = {name: as_shape(sizes_from_json(each, symbols)) for name, each in positions}
        return Signature(types(inputs), types(outputs), {}, moved, as_shape(sizes_from_json(margins, symbols)))

    def command(verb: Any, *rest: Any) -> Invoke[P] | Measure:
        if verb == "measure":
            return Measure(signature(*rest[0]))
        operands, sizes, results, location, routines = rest
        routines = [next_part() if each is None else decode_script(each, next_part) for each in routines]
        sizes = list(map(as_shape, sizes_from_json(sizes, symbols)))
        return Invoke(verb, routines, dict(operands), sizes, types(results.items()), str(location))

    commands = [command(*each) for each in fields["commands"]]
    script = Script(
        signature(*fields["signature"]), commands, dict(fields["outputs"]), dict(fields["seen_as"]), fields["reason"]
    )
    _check(script)
    return script


def _check(script: Script[Any]) -> None:
    values, known = {f"v{n}" for n in range(len(script.signature.inputs))}, set(script.signature.symbols)
    for command in script.commands:
        if isinstance(command, Measure):
            known.update(command.values.symbols)
            fits = values.issuperset({*command.values.inputs, *command.values.positions})
            sizes = list(command.values.margins)
        else:
            fits = values.issuperset(command.operands.values()) and _fits_routines(command)
            sizes = [size for each in command.sizes for size in each]
            sizes += [size for each in command.results.values() for size in each.shape if command.verb == "run"]
            values.update(command.results)
        if not fits or any(symbols_of(size) - known for size in sizes):
            raise ValueError("a command needs a value, a size or a routine that it does not have")
    if not values.issuperset(script.outputs.values()) or list(script.outputs) != list(script.signature.outputs):
        raise ValueError("an output has no value")
    if any(ml_dtypes.__dict__[name]().nbytes != 1 for name in script.seen_as.values()):
        raise ValueError("a type is not one of a byte")


def _fits_routines(command: Invoke[Any]) -> bool:
    needed = {name for each in command.routines for name in each.signature.inputs} - {SIZES}
    needed |= {CONDITION} if command.verb != "run" else set()
    needed |= set(command.results) if command.verb == "repeat" else set()
    return (
        command.verb in get_args(Verb)
        and len(command.routines) == len(command.sizes) == 1 + (command.verb == "branch")
        and needed <= command.operands.keys()
        and all(command.results.keys() <= each.signature.outputs.keys() for each in command.routines)
        and not any(each.signature.states for each in command.routines)
    )

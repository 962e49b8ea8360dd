"""Each form that an op has had since opset 7, with each value of its attributes, against ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest

from foldwise.frontends.onnx.call import OLDEST_OPSET
from tests.onnx.forms import FORMS
from tests.onnx.peer import assert_same, one_node, session_of
from tests.onnx.support import compiled

SCHEMAS = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version)
MOST_DRAWS = 60


def forms_of(op):
    """Most versions only add types, and those are left out."""
    versions = [each for each in SCHEMAS if each.name == op and not each.deprecated]
    first = max(sum(each.since_version <= OLDEST_OPSET for each in versions) - 1, 0)
    forms = {}
    for schema in versions[first:]:
        defaults = sorted((name, str(each.default_value)) for name, each in schema.attributes.items())
        forms.setdefault(str([defaults, [each.name for each in schema.inputs]]), schema)
    return forms.values()


def choices_for(schema, table):
    names = {"operands", "outputs", *schema.attributes, *(each.name for each in schema.inputs)}
    return {name: values for name, values in table.items() if name in names}


def model_of(schema, values):
    operands = list(values.get("operands", ()))
    for formal in schema.inputs[len(operands) :]:
        value = values.get(formal.name)
        is_python_float = not isinstance(value, np.ndarray) and np.asarray(value).dtype == float
        operands.append(np.float32(value) if is_python_float else value)
    attributes = {name: value for name, value in values.items() if name in schema.attributes}
    return one_node(schema, operands, attributes, values.get("outputs", 1), min(len(values.get("operands", ())), 1))


@pytest.mark.external
@pytest.mark.parametrize(
    ("schema", "table"),
    [
        pytest.param(schema, table, id=f"{op} {schema.since_version}")
        for ops, table in FORMS
        for op in ops.split()
        for schema in forms_of(op)
        if schema.since_version in table.get("versions", [schema.since_version])
    ],
)
def test_each_value_of_each_form(schema, table):
    """Combinations are drawn until each value has been in one that ONNX Runtime takes."""
    pytest.importorskip("onnxruntime")
    choices, draw, compared = choices_for(schema, table), random.Random(0), 0
    untried = {name: set(range(len(values))) for name, values in choices.items()}
    for attempt in range(MOST_DRAWS):
        picks = {name: draw.randrange(len(values)) for name, values in choices.items()}
        if attempt and not any(pick in untried[name] for name, pick in picks.items()):
            continue
        proto, arguments = model_of(schema, {name: choices[name][pick] for name, pick in picks.items()})
        try:
            wanted = session_of(proto).run(None, arguments)
        except Exception:  # its errors have no common base
            continue
        assert_same(compiled(proto), arguments, wanted, label=onnx.printer.to_text(proto.graph.node[0]))
        untried, compared = {name: untried[name] - {pick} for name, pick in picks.items()}, compared + 1
    assert compared

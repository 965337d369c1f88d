"""Decodes arbitrary IPC messages."""

import builtins
import contextlib
import json
import typing
from collections import ChainMap, defaultdict
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.runtime.ipc import framing, helper_messages, snapshot_messages, worker_messages
from tests.strategies import JSON_VALUES

MESSAGE_TYPES = [
    value
    for module in (helper_messages, snapshot_messages, worker_messages)
    for value in vars(module).values()
    if isinstance(value, type) and framing.IpcMessage in value.__mro__[1:] and fields(value)
]
EXAMPLES = [None, True, 7, 0.5, "text", [], {}]


def field_types(kind):
    """Evaluates the annotations. A name that is not built in is a TypedDict, or an item's type."""
    names = ChainMap(vars(builtins), defaultdict(lambda: dict))
    return {field.name: eval(field.type, {}, names) for field in fields(kind)}


def has_type(value, annotation):
    """As in Python, a bool counts as an int, and an int as a float."""
    if typing.get_origin(annotation) in (list, dict):
        return isinstance(value, typing.get_origin(annotation))
    if members := typing.get_args(annotation):
        return any(has_type(value, member) for member in members)
    return isinstance(value, (int, float) if annotation is float else annotation)


@pytest.mark.parametrize("kind", MESSAGE_TYPES, ids=lambda kind: kind.__name__)
def test_a_message_is_decoded_exactly_if_each_field_has_its_type(kind):
    types = field_types(kind)
    valid = {f.name: next(v for v in EXAMPLES if has_type(v, types[f.name])) for f in fields(kind)}
    for name in valid:
        for value in EXAMPLES:
            values = valid | {name: value}
            body = {kind.wire_names.get(key, key): item for key, item in values.items()}
            raw = json.dumps({"type": kind.wire_tag, **body}).encode()
            if has_type(value, types[name]):
                assert framing.decode(raw) == kind(**values)
            else:
                with pytest.raises(framing.IpcProtocolError):
                    framing.decode(raw)


@given(st.data(), st.sampled_from(MESSAGE_TYPES), JSON_VALUES, st.binary(max_size=9))
def test_any_bytes_give_a_well_typed_message_or_a_protocol_error(data, kind, tag, junk):
    types = field_types(kind)
    content = {kind.wire_names.get(f.name, f.name): data.draw(JSON_VALUES) for f in fields(kind)}
    for body in ({"type": kind.wire_tag, **content}, {"type": tag}, tag):
        encoded = json.dumps(body).encode()
        for raw in (encoded, encoded[:-1] + junk):
            with contextlib.suppress(framing.IpcProtocolError):
                if isinstance(message := framing.decode(raw), kind):
                    assert all(has_type(v, types[name]) for name, v in vars(message).items())

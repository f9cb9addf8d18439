"""Protobuf's text format, read against the fields that LBANN's readers and metadata have."""

import difflib
import io
from collections.abc import Mapping
from typing import Any

from ...core.errors import DataError, UsageError
from ...core.files import PathLike
from .text import MOST_NESTING, read_config

try:
    from google.protobuf import text_format
except ImportError:
    raise UsageError("Prototext needs protobuf: pip install 'torch-sciload[lbann]'.") from None

PIECES = ("Undefined", "JAG_Image", "JAG_Scalar", "JAG_Input")
OLD_NAMES = {
    "index_list_per_trainer": "sample_list_per_trainer",
    "index_list_per_model": "sample_list_per_model",
    "percent_of_data_to_use": "fraction_of_data_to_use",
    "validation_percent": "validation_fraction",
    "tournament_percent": "tournament_fraction",
}


def _each(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# A field's kind is a type, an enumeration, a message, a list of one of these if it may be
# repeated, or None if it has no bearing on the samples.
_READER = {
    **_each(str, "name role sample_list index_list data_filedir data_filename"),
    **_each(bool, "shuffle sample_list_per_trainer sample_list_per_model"),
    **_each(bool, "gan_labelling is_partitioned"),
    **_each(float, "fraction_of_data_to_use validation_fraction tournament_fraction"),
    **_each(int, "absolute_sample_count max_files_to_load"),
    **_each(None, "sample_list_keep_order data_local_filedir label_filename first_n"),
    **_each(None, "num_labels disable_labels disable_responses enable_labels enable_responses"),
    **_each(None, "gan_label_value partition_overlap partition_mode transforms image_preprocessor"),
    **_each(None, "data_schema_filename experiment_schema_filename"),
}
_SCHEMA = {
    **_each(str, "image_prefix scalar_prefix input_prefix"),
    **_each(int, "image_width image_height image_num_channels"),
    **_each([str], "jag_image_keys jag_scalar_keys jag_input_keys"),
    **_each([str], "jag_scalar_filters jag_input_filters"),
    **_each(
        [{"key_prefix": str, "min_len": int}], "jag_scalar_prefix_filters jag_input_prefix_filters"
    ),
    **_each([{"pieces": [PIECES]}], "independent dependent"),
    "split_jag_image_channels": bool,
}
_NORMALIZATION = {
    f"jag_{piece}_normalization_params": [{"scale": float, "bias": float}]
    for piece in ("image", "scalar", "input")
}
_TOP = {
    "data_reader": {
        "reader": [_READER],
        "requires_data_set_metadata": bool,
        "max_par_io_size": None,
    },
    "data_set_metadata": {"schema": _SCHEMA, "normalization": _NORMALIZATION},
    **_each(None, "model optimizer trainer motif_definitions"),
}
_HOMES = (
    dict.fromkeys(_READER, "reader")
    | dict.fromkeys(_SCHEMA, "schema")
    | dict.fromkeys(_NORMALIZATION, "normalization")
    | {name: home for home in ("data_reader", "data_set_metadata") for name in _TOP[home]}
)
_EXPECTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


class Message(dict[str, Any]):
    """The fields that a block has, and where they were written."""

    def __init__(self, where: str = "") -> None:
        self.where = where
        self.places: dict[str, str] = {}

    def fail(self, field: str, problem: str) -> DataError:
        """An error at a field's line, or at the block's if it lacks that field."""
        return DataError(f"{self.places.get(field, self.where)}: {problem}")


def read_prototext(path: PathLike) -> Message:
    """A file's top level. A field that LBANN would not know is an error, never passed over."""
    return _Parser(path).message(_TOP, "", 0)


class _Parser:
    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.tokens = text_format.Tokenizer(io.StringIO(read_config(path)))

    def where(self) -> str:
        return f"{self.path}, line {max(1, self.tokens.ParseError('').GetLine())}"

    def unexpected(self, wanted: str) -> DataError:
        found = repr(self.tokens.token[:80]) if self.tokens.token else "the end of the file"
        return DataError(f"{self.where()}: expected {wanted}, but found {found}. Correct it.")

    def message(self, fields: Mapping[str, Any] | None, end: str, depth: int) -> Message:
        tokens, message = self.tokens, Message(self.where())
        if depth > MOST_NESTING:
            raise DataError(f"{message.where}: blocks nest over {MOST_NESTING} deep. Close them.")
        while tokens.token != end:
            where, name = self.where(), OLD_NAMES.get(tokens.token, tokens.token)
            if not name.isidentifier():
                raise self.unexpected(f"a field's name or {end!r}" if end else "a field's name")
            if fields is not None and name not in fields:
                raise DataError(f"{where}: {name[:80]!r} is not a field {_hint(name, fields)}.")
            kind = fields and fields[name]
            if name in message and not isinstance(kind, list):
                raise DataError(f"{where}: {name} is given twice. Keep one.")
            tokens.NextToken()
            tokens.TryConsume(":")
            if kind is None:
                self.values(None, name, depth)
            elif isinstance(kind, list):
                message.setdefault(name, []).extend(self.values(kind[0], name, depth))
            else:
                message[name] = self.value(kind, name, depth)
            message.places.setdefault(name, where)
            if not tokens.TryConsume(","):
                tokens.TryConsume(";")
        tokens.NextToken()
        return message

    def values(self, kind: Any, name: str, depth: int) -> list[Any]:
        if not self.tokens.TryConsume("["):
            return [self.value(kind, name, depth)]
        values = []
        while not self.tokens.TryConsume("]"):
            values.append(self.value(kind, name, depth))
            if not self.tokens.TryConsume(",") and self.tokens.token != "]":
                raise self.unexpected(f"',' or ']' in {name}")
        return values

    def value(self, kind: Any, name: str, depth: int) -> Any:
        tokens, token = self.tokens, self.tokens.token
        if token in ("{", "<") and isinstance(kind, dict | None):
            where = self.where()
            tokens.NextToken()
            message = self.message(kind, "}" if token == "{" else ">", depth + 1)
            message.where = where
            return message
        try:
            if kind is str or (kind is None and token.startswith(("'", '"'))):
                return tokens.ConsumeString()
            if kind is float:
                return tokens.ConsumeFloat()
            if kind is bool:
                return tokens.ConsumeBool()
            if kind is int and not token.startswith("-"):
                return tokens.ConsumeInteger()
            if kind is None and token.lstrip("+-.")[:1].isalnum():
                return tokens.NextToken()
            if kind is PIECES and token in (*PIECES[1:], "1", "2", "3"):
                tokens.NextToken()
                return PIECES[int(token)] if token.isdigit() else token
        except (text_format.ParseError, ValueError):
            pass
        wanted = "'{'" if isinstance(kind, dict) else _EXPECTED.get(kind, "a value")
        raise self.unexpected(f"{' or '.join(PIECES[1:]) if kind is PIECES else wanted} for {name}")


def _hint(name: str, fields: Mapping[str, Any]) -> str:
    if name in _HOMES:
        return f"of this block. Move it inside {_HOMES[name]} {{ }}"
    close = difflib.get_close_matches(name[:80].lower(), fields, 1)
    return "that the JAG reader has. " + (f"Write {close[0]}" if close else "Remove it")

"""Reading a config file."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cavcore.config.base import normalize_case
from cavcore.utils.errors import InputError

# YAML 1.1 parses 01234 as an octal integer, and 12:30 as one in base 60.
_NUMERIC_STRING = re.compile(r"[-+]?(0\d+|\d+(:\d+)+)")

_STRING_TAG, _NULL_TAG = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


def _iterate_values(node: yaml.Node, key: str | None = None) -> Iterator[yaml.Node]:
    """Yield the values of a mapping: that of `key`, or by default all."""
    if isinstance(node, yaml.MappingNode):
        yield from (v for k, v in node.value if key is None or normalize_case(k.value) == key)


def _iterate_word_nodes(document: yaml.Node) -> Iterator[yaml.Node]:
    """Yield the words and replacements of all concepts. A null replacement is no word."""
    sections = _iterate_values(document, "concepts")
    concepts = (concept for section in sections for concept in _iterate_values(section))
    for words in (node for concept in concepts for node in _iterate_values(concept, "words")):
        if isinstance(words, yaml.SequenceNode):
            yield from words.value
        elif isinstance(words, yaml.MappingNode):
            yield from (key for key, _ in words.value if key.value != "<<")
        values = _iterate_values(words)
        yield from (node for node in (words, *values) if node.tag != _NULL_TAG)


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that keeps numeric strings and `words` as text, and rejects duplicate keys."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Keep the spelling of words such as no, on and 1.50."""
        for word in _iterate_word_nodes(node):
            if isinstance(word, yaml.ScalarNode):
                word.tag = _STRING_TAG
        return super().construct_document(node)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """Parse an integer, unless it would be read as octal or base 60."""
        if _NUMERIC_STRING.fullmatch(node.value):
            return node.value
        return super().construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Reject a duplicate key. PyYAML keeps only the last, which could drop a concept."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_yaml_int)


def read_config(path: str | Path) -> Any:
    """Parse a YAML or JSON config without validating it. Raise `InputError` if it is unreadable."""
    try:
        with open(path, "rb") as file:
            is_json = Path(path).suffix.lower() == ".json"  # JSON may have tabs, unlike YAML
            return json.load(file) if is_json else yaml.load(file, _StrictLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from error


def _parse_scalar(text: str) -> Any:
    """Return what YAML makes of `text` without quotes, if that is a scalar, and else `text`."""
    with suppress(yaml.YAMLError, ValueError):
        if not isinstance(value := yaml.safe_load(text), dict | list):
            return value
    return text


def restore_strings(config: Any, file_config: Any) -> Any:
    """Restore in Snakemake's `config` the strings, such as 01234, that it parsed as other types.

    `file_config` is the same file from `read_config`. Values overridden by --config are kept.
    """
    if isinstance(config, dict) and isinstance(file_config, dict):
        lost_keys = [key for key in file_config if isinstance(key, str) and key not in config]
        parsed_keys = {key: _parse_scalar(key) for key in lost_keys}
        items = [(k, v) for k, v in config.items() if k not in parsed_keys.values()]
        items += [(key, config[parsed]) for key, parsed in parsed_keys.items() if parsed in config]
        return {key: restore_strings(value, file_config.get(key)) for key, value in items}
    if isinstance(config, list) and isinstance(file_config, list):
        is_same_length = len(config) == len(file_config)
        return list(map(restore_strings, config, file_config)) if is_same_length else config
    is_parsed = isinstance(file_config, str) and not isinstance(config, str)
    return file_config if is_parsed and config == _parse_scalar(file_config) else config

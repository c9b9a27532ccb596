"""Every setting of every supported vLLM is in the namespace, or is left out for a known reason.

These tests read each version's sources, since importing four versions would be slow.
"""

import ast
import dataclasses
import functools
from pathlib import Path

import pytest
import vllm
from support.wheels import sources_of
from vllm import envs

from kvpool_client._vllm_compat.versions import SUPPORTED_VLLM, minor_version
from kvpool_client.vllm._namespace import settings, specs

LINES = (Path(__file__).parent / "vllm_variables.txt").read_text().splitlines()
LEFT_OUT_VARIABLES = [name for line in LINES if not line.startswith("#") for name in line.split()]
# Like any field that settings.py does not list, it counts when it is set.
COUNTED_SETTINGS = {"attention_config": {"use_non_causal"}}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        minor_version() != SUPPORTED_VLLM[0], reason="the run on the oldest reads every version"
    ),
]


@functools.cache
def module(version, path):
    is_installed = version == minor_version()
    folder = Path(vllm.__path__[0]) if is_installed else sources_of(f"vllm=={version}.0") / "vllm"
    return ast.parse((folder / path).read_text())


def classes_in(tree):
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def fields_in(node):
    fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
    return {each.target.id for each in fields if "ClassVar" not in ast.unparse(each.annotation)}


def settings_of(version, part):
    topic = part.removesuffix("_config")
    return fields_in(classes_in(module(version, f"config/{topic}.py"))[f"{topic.title()}Config"])


def variables_of(version):
    """The code that reads each variable, by its name."""
    (table,) = (
        node.value
        for node in module(version, "envs.py").body
        if isinstance(node, ast.AnnAssign) and node.target.id == "environment_variables"
    )
    return {key.value: reader for key, reader in zip(table.keys, table.values, strict=True)}


@pytest.mark.parametrize("part", settings.LEFT_OUT)
def test_each_setting_is_classified_and_each_classified_one_exists(part):
    found = {name for version in SUPPORTED_VLLM for name in settings_of(version, part)}
    assert found == settings.LEFT_OUT[part] | COUNTED_SETTINGS.get(part, set())


def test_each_variable_is_classified_once_and_each_classified_one_exists():
    found = {name for version in SUPPORTED_VLLM for name in variables_of(version)}
    classified = [*LEFT_OUT_VARIABLES, *settings.VARIABLES]
    assert found == set(classified) and len(found) == len(classified)


@pytest.mark.parametrize("version", SUPPORTED_VLLM)
def test_a_variable_that_is_not_set_adds_nothing_to_a_namespace(version):
    for name, reader in variables_of(version).items():
        if name in settings.VARIABLES:
            read = eval(ast.unparse(reader), dict(vars(envs)))
            assert read() == settings.VARIABLES[name], name


def test_the_sources_are_read_as_python_reads_them():
    assert variables_of(minor_version()).keys() == envs.environment_variables.keys()
    fields = {field.name for field in dataclasses.fields(vllm.config.CacheConfig)}
    assert settings_of(minor_version(), "cache_config") == fields


def test_each_field_of_a_known_spec_or_manager_is_classified():
    """One that is not would be safe, but would change the ids of namespaces that are in use."""
    ascend = sources_of("vllm-ascend==0.35.0rc1") / "vllm_ascend" / "core"
    trees = [ast.parse(path.read_text()) for path in ascend.glob("kv_cache_*.py")]
    for version in SUPPORTED_VLLM:
        trees.append(module(version, "v1/kv_cache_interface.py"))
        trees.append(module(version, "v1/core/single_type_kv_cache_manager.py"))
    found = set()
    for name, node in (item for tree in trees for item in classes_in(tree).items()):
        if name in (*specs._KNOWN_SPECS, "KVCacheSpec"):
            found |= fields_in(node)
        elif name in (*specs._KNOWN_MANAGERS, "DFlashSlidingWindowManager"):
            found.update(*map(fields_in, classes_in(node).values()))
    assert found == specs._LEFT_OUT | specs._USUAL_VALUES.keys()

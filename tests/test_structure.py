"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
import graphlib
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

import marl

PACKAGE = Path(marl.__file__).parent
COMPAT = "marl.cluster.compat"


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("marl", include_external_packages=True, cache_dir=None)


@pytest.fixture(scope="module")
def trees(graph):
    def file_of(name):
        path = PACKAGE.joinpath(*name.split(".")[1:])
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    return {name: ast.parse(file_of(name).read_text()) for name in ["marl", *graph.find_descendants("marl")]}


def test_no_import_circle_even_through_annotations(graph, trees):
    lazy = ("marl", "marl.algorithms")  # they import their exports at first use
    imports = {name: graph.find_modules_directly_imported_by(name) for name in trees if name not in lazy}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("marl.sampling.runner") < order.index("marl.rllib.config")


def test_no_folder_has_more_than_15_modules(graph, trees):
    sizes = Counter(name if graph.find_children(name) else name.rpartition(".")[0] for name in trees)
    assert max(sizes.values()) <= 15, sizes.most_common(3)


def test_classes_and_public_functions_have_docstrings(trees):
    def is_inherited(module, owner, name):
        bases = getattr(importlib.import_module(module), owner).__mro__[1:]
        return any(name in vars(base) and inspect.getdoc(vars(base)[name]) for base in bases)

    def lacks(node):
        is_public = isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
        return (is_public or isinstance(node, ast.ClassDef)) and not ast.get_docstring(node)

    missing = []
    for module, tree in trees.items():
        for node in tree.body:
            if lacks(node):
                missing.append(f"{module}.{node.name}")
            for method in filter(lacks, node.body if isinstance(node, ast.ClassDef) else []):
                if not is_inherited(module, node.name, method.name):
                    missing.append(f"{module}.{node.name}.{method.name}")
    assert not missing


def test_rays_internals_are_in_one_file(trees):
    from ray.rllib.algorithms.algorithm import Algorithm, AlgorithmConfig
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.core.learner.torch.torch_learner import TorchLearner
    from ray.rllib.env.env_runner_group import EnvRunnerGroup
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    extended = (Algorithm, AlgorithmConfig, EnvRunnerGroup, LearnerGroup, MultiAgentEnvRunner, TorchLearner)
    files = {inspect.getfile(base) for kind in extended for base in kind.__mro__ if "ray" in base.__module__}
    private = set(
        re.findall(r"(?:self\.|def )(_[a-z]\w+)", "".join(Path(each).read_text() for each in files))
    )

    private -= {"_call", "_monitor", "_update"}  # ours by chance, on other classes

    def uses(tree):
        text = ast.unparse(tree)
        if not re.search(r"(?m)^\s*(from|import) (ray|marl\.rllib)\b", text):
            return set()
        imported = re.findall(r"\bray(?:\.\w+)*\._\w+|from ray\S* import .*\b_\w+", text)
        return {*imported, *private.intersection(re.findall(r"(?:\.|def )(_\w+)", text))}

    found = {module: names for module, tree in trees.items() if (names := uses(tree))}
    assert {"_set_up_metrics", "ray._private"} <= found.pop(COMPAT) and not found

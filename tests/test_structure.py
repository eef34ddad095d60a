"""What keeps the packages apart, beside the import layers in pyproject.toml."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import draftgate
from draftgate.engine.process import child_log

SOURCE = Path(draftgate.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in SOURCE.rglob("*.py")
}
# The gateway answers /health, /metrics, /v1/models and the four APIs itself, so those are free.
ENDPOINT = re.compile(
    r"/(slots|props|completion\b|tokenize|detokenize|apply-template|infill|rerank|embedding|lora-)"
    r"|/(count_tokens|input_tokens|transcriptions|control)\b"
)
FIELD = re.compile(
    r"^((prompt|predicted|cache|draft)_(n|ms)|timings|(prompt|return)_progress|total_slots"
    r"|is_(processing|sleeping)|id_task|n_(past|saved|restored)|speculative\.\w+)$"
)
LOG_LINE = re.compile(r"buffer size|_Mapped|Flash Attention|layers to GPU|llama_memory_")
MARKS = [mark for mark in (*child_log._CAUSES, *child_log._WARNINGS) if mark != "out of memory"]


def texts(tree):
    """Strings that the program uses, which docstrings are not."""
    docs = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in docs)
    return [node.value for node in constants if isinstance(node.value, str)]


def is_the_servers(text):
    patterns = (ENDPOINT, FIELD, LOG_LINE)
    return any(p.search(text) for p in patterns) or any(m.lower() in text.lower() for m in MARKS)


def test_only_engine_spells_the_servers_endpoints_fields_and_log_lines():
    spelled = {name: list(filter(is_the_servers, texts(tree))) for name, tree in TREES.items()}
    assert spelled["engine/client/slots.py"] and spelled["engine/process/child_log.py"]
    assert not {name: found for name, found in spelled.items() if found and "engine/" not in name}


def test_only_engine_names_a_dialect():
    for name, tree in TREES.items():
        imports = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom))
        taken = {a.name for n in imports if n.module.endswith(".dialects") for a in n.names}
        assert "engine/" in name or not any(map(str.isupper, taken)), name


PURE_MODULES = {
    *("bisect", "collections", "dataclasses", "enum", "functools", "hashlib", "itertools", "math"),
    *("operator", "random", "re", "statistics", "typing"),
    *("draftgate.policy", "draftgate.search", "draftgate.state.base", "draftgate.state.search"),
    "draftgate.state.speeds",
}


def test_the_policy_and_the_search_have_no_clock_and_no_input_or_output():
    pure = {name: tree for name, tree in TREES.items() if name.startswith(("policy/", "search/"))}
    assert {"policy/router.py", "search/planner.py"} <= pure.keys()
    for name, tree in pure.items():
        nodes = list(ast.walk(tree))
        modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        allowed = tuple(f"{module}." for module in PURE_MODULES)
        assert [module for module in modules if not f"{module}.".startswith(allowed)] == [], name
        assert not {n.id for n in nodes if isinstance(n, ast.Name)} & {"open", "print"}, name
        assert not any(isinstance(node, ast.AsyncFunctionDef) for node in nodes), name


def written(tree):
    """Each attribute that is assigned, as the names that lead to it."""
    stores = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute))
    return [ast.unparse(n).split(".") for n in stores if isinstance(n.ctx, ast.Store)]


def test_a_backend_is_written_only_by_itself():
    own = {path[1] for path in written(TREES["pool/backends/backend.py"]) if path[0] == "self"}
    holders = {"backend", "source", "target", "victim", "own", "other", "b", "paused_source"}
    assert {"life", "server", "cutoff"} <= own
    for name, tree in TREES.items():
        paths = written(tree) if name.startswith(("pool/", "idle/", "api/", "service/")) else []
        assert not [p for p in paths if p[-1] in own and p[-2].lstrip("_") in holders], name


def test_the_api_writes_into_nothing_of_the_pool():
    pools = {"backend", "lease", "ticket", "model", "situation", "pool", "server", "route"}
    for name, tree in TREES.items():
        paths = written(tree) if name.startswith("api/") else []
        assert not [p for p in paths if pools & {part.lstrip("_") for part in p[:-1]}], name


def test_no_modules_import_each_other_even_for_types():
    modules = {f"draftgate.{name[:-3].replace('/', '.')}": tree for name, tree in TREES.items()}
    graph = {
        module: {
            name
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if name in modules
        }
        for module, tree in modules.items()
    }
    assert "draftgate.pool.backends.backend" in graph["draftgate.pool.queue.lease"]
    TopologicalSorter(graph).prepare()

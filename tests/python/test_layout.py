"""The rules for the library's source that neither rustc nor clippy checks."""

import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
USE = re.compile(r"^\s*(pub(?:\([\w: ]+\))? )?use ([^;]+);", re.M)


def read_modules():
    """The text of each file of the library, without comments and tests, by its module's path."""
    modules = {}
    for file in SOURCE.rglob("*.rs"):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        if not {"cli", "fuzz", "tests"} & set(parts):
            text = re.split(
                r"^#\[cfg\(test\)\]\n(?:pub\(\w+\) )?mod \w+ \{", file.read_text(), flags=re.M
            )[0]
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = re.sub(
                r"//.*", "", text
            )
    return modules


def imports_of(text):
    """The path of each name that `text` imports."""
    imports = {}
    for _, tree in USE.findall(text):
        path, starts = [], []
        for token in re.findall(r"as \w+|\w+|[{},]", tree + ","):
            if token == "{":
                starts.append(len(path))
            elif token in ",}":
                start = starts[-1] if starts else 0
                if len(path) > start:
                    alias = path.pop()[3:] if path[-1].startswith("as ") else None
                    whole = path[:-1] if path[-1] == "self" else path[:]
                    imports[alias or whole[-1]] = whole
                if token == "}":
                    starts.pop()
                del path[starts[-1] if starts else 0 :]
            else:
                path.append(token)
    return imports


def dependencies(modules):
    """For each module, those that define the items it uses. Passing a name on is no use of it."""
    imports = {module: imports_of(text) for module, text in modules.items()}

    def definer(module, path):
        for place, name in enumerate(path):
            imported, rest = imports[module].get(name), path[place + 1 :]
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in modules and (rest or not imported):
                module = (*module, name)
            elif imported and imported[0] != name:
                return definer(module, imported + rest)
            else:
                return module if place else None
        return None

    graph = {}
    for module, text in modules.items():
        paths = set(re.findall(r"(?<![:\w.])\w+(?:::\w+)*", USE.sub("", text)))
        graph[module] = {definer(module, path.split("::")) for path in paths} - {None, module}
    return graph


def test_uses_are_followed_through_what_a_module_passes_on():
    modules = {
        (): "",
        ("a",): "pub(crate) use inner::{One, Two as Second};",
        ("a", "inner"): "fn f() { crate::b::g() }",
        ("b",): "use crate::{a::{self, Second}, c::Unused}; fn g(_: Second) {}",
        ("c",): "use super::a; fn h(_: a::One) {}",
    }
    assert dependencies(modules) == {
        (): set(),
        ("a",): set(),
        ("a", "inner"): {("b",)},
        ("b",): {("a", "inner")},
        ("c",): {("a", "inner")},
    }


def test_no_files_use_each_other_in_a_cycle():
    graph = dependencies(read_modules())
    assert ("task", "context") in graph["task", "stage"]
    TopologicalSorter(graph).prepare()


def test_no_two_types_have_one_name():
    pattern = re.compile(r"^\s*(?:pub\S* |pub\(in \S+ )?(?:struct|enum|trait) (\w+)", re.M)
    names = Counter(name for text in read_modules().values() for name in pattern.findall(text))
    assert names["Loader"] == 1
    assert [name for name, count in names.items() if count > 1] == []

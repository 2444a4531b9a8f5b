"""A search for a class finds one definition."""

import collections
import pathlib
import re

import oxide

RELEASED_TWICE = {"Tile": ["lang/tiles/values.py", "lang/warp.py"]}


def test_no_class_name_is_defined_twice():
    root = pathlib.Path(oxide.__file__).parent
    files = collections.defaultdict(list)
    for path in sorted(root.rglob("*.py")):
        for name in re.findall(r"^class (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE):
            files[name].append(path.relative_to(root).as_posix())
    assert {name: where for name, where in files.items() if len(where) > 1} == RELEASED_TWICE

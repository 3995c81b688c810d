import re
from pathlib import Path

import pytest
from ranks import WORLD

PAGE = (Path(__file__).parents[3] / "docs/trainers.md").read_text()


@pytest.mark.skipif(WORLD > 1, reason="the examples launch no ranks")
@pytest.mark.parametrize("section", ["Lightning", "Accelerate"])
def test_the_example_of_a_section_runs(section):
    exec(re.search(f"## {section}\n\n```python\n(.*?)```", PAGE, re.S)[1], {"__name__": "page"})

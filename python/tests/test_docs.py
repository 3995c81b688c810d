import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python", "pytorch", "long-runs", "python-functions", "serving"])
def test_the_examples_of_a_page_run(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert examples
    names = {}
    for example in examples:
        # Only that page's examples build on each other.
        exec(example, names if page == "serving" else {})

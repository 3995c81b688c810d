import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python", "pytorch", "long-runs", "python-functions"])
def test_the_examples_of_a_page_run(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert examples
    for example in examples:
        exec(example, {})

"""Where the repository is, and the code in its manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_blocks(page):
    """Each block is padded with empty lines, so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]

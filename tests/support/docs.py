"""Reads the code of the docs."""

import re


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)

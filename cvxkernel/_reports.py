"""Reports of lines and one table, for a terminal and for a notebook."""

import html
from collections.abc import Sequence


def format_text_report(
    above: Sequence[str], table: Sequence[Sequence[str]], below: Sequence[str]
) -> str:
    """A report for the terminal: lines, a table whose first row is its header, and more lines."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*above, *lines, *below])


def format_html_report(
    above: Sequence[str], table: Sequence[Sequence[str]], below: Sequence[str]
) -> str:
    """The same report for a notebook."""

    def format_elements(tag: str, texts: Sequence[str], style: str = "") -> str:
        # MathJax would read a user's dollar signs as the start of a formula.
        escaped = (html.escape(text).replace("$", "<span>$</span>") for text in texts)
        return "".join(f"<{tag}{style}>{text}</{tag}>" for text in escaped)

    left = ' style="text-align:left"'
    rows = "".join(
        f"<tr>{format_elements('td' if k else 'th', row, left)}</tr>" for k, row in enumerate(table)
    )
    table_html = f"<table>{rows}</table>" if rows else ""
    body = format_elements("p", above) + table_html + format_elements("p", below)
    return f'<div class="tex2jax_ignore">{body}</div>'

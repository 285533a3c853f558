"""Each relative link in the repository's Markdown leads to a file, and to a heading if it names one."""

import os
import re
import urllib.parse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def pages(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "build"]
        yield from (Path(folder, name) for name in names if name.endswith(".md"))


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    titles = (re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"(?m)^#+ +(.*)", prose(page)))
    counts = Counter(re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken_links(root: Path) -> Iterator[str]:
    for page in pages(root):
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            url = urllib.parse.urlsplit(link)
            target = page.parent / urllib.parse.unquote(url.path) if url.path else page
            if url.scheme:
                continue
            if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
                yield f"{page.relative_to(root)}: {link}"


def test_no_link_is_broken() -> None:
    assert not "\n".join(broken_links(ROOT))


def test_broken_links_are_found(tmp_path: Path) -> None:
    (tmp_path / "a.md").write_text("# `hpk up`, again\n```sh\n# comment [x](code.md)\n```\n")
    (tmp_path / "b.md").write_text("[1](a.md#hpk-up-again) [2](a.md#comment) [3](c.md) [4](#none) [5](https://x.test)")
    assert list(broken_links(tmp_path)) == ["b.md: a.md#comment", "b.md: c.md", "b.md: #none"]

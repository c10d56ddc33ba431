"""Renders Markdown as GitHub does, raw HTML allowed, and prints its cells and any tags that are not ours."""

import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import cmarkgfm

OWN_TAGS = set("h2 h3 p strong ol ul li blockquote details summary table thead tbody tr th td".split())


class Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.cells = [], []

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_comment(self, data):
        self.tags.append("comment")

    def handle_data(self, data):
        if self.tags[-1:] == ["td"]:
            self.cells.append(data)


reader = Reader()
source = Path(sys.argv[1]).read_text(encoding="utf-8")
reader.feed(cmarkgfm.github_flavored_markdown_to_html(source, cmarkgfm.Options.CMARK_OPT_UNSAFE))
print(json.dumps({"cells": reader.cells, "foreign_tags": list(set(reader.tags) - OWN_TAGS)}))

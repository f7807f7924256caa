"""Counts, sorts, encodes and searches the words of the text in the first argument."""

import collections
import heapq
import itertools
import json
import pathlib
import re
import sys


class Trie:
    def __init__(self):
        self.children, self.count = {}, 0

    def add(self, word):
        node = self
        for letter in word:
            node = node.children.get(letter) or node.children.setdefault(letter, Trie())
        node.count += 1

    def size(self):
        return 1 + sum(child.size() for child in self.children.values())


trie, pairs, sizes = Trie(), collections.Counter(), []
for number, line in enumerate(pathlib.Path(sys.argv[1]).read_text().splitlines()):
    words = re.findall(r"[a-z]+", line)
    for word in words:
        trie.add(word)
    pairs.update(itertools.pairwise(words))
    record = json.loads(
        json.dumps({"line": number, "words": sorted(set(words), key=len)})
    )
    heapq.heappush(sizes, (len(record["words"]), f"{number:08d}"))
print(trie.size(), pairs.most_common(3), heapq.nlargest(3, sizes))

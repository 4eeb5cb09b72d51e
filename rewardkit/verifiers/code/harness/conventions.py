"""What tests and programs take for granted."""

#: Tests may import the response's code under this name.
SOLUTION = "solution"
#: The file through which pytest finds the tests, and its text.
COLLECTED = "collected.py"
COLLECTED_TEXT = "import __main__\nglobals().update({k: v for k, v in vars(__main__).items() if k[:2] != '__'})\n"

# LeetCode and LiveCodeBench run a program with the contents of these modules at hand. A later one hides an earlier one.
_OPENED = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json "
    "builtins typing"
)
PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in _OPENED.split()),
        f"import {', '.join(_OPENED.split())}",
        "sys.setrecursionlimit(50_000)",
    ]
)

#: LeetCode's starter code shows these only in a comment.
LEETCODE_NODES = """
class ListNode:
    def __init__(self, val=0, next=None):
        self.val = val
        self.next = next

class TreeNode:
    def __init__(self, val=0, left=None, right=None):
        self.val = val
        self.left = left
        self.right = right
"""

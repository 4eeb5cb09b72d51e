"""Right programs pass, though their tests run in another process."""

import shutil

import pytest

import rewardkit as rk

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap: apt-get install bubblewrap")

# Each is a program and its tests, which pass in one plain Python process too.
PROGRAMS = {
    "values": (
        "def echo(x): return x\ndef text(x): return repr(x)\ndef power(n): return 7 ** n",
        """
import array, collections as c, datetime as d, decimal, fractions, pathlib, re, types, uuid
for value in [
    None, True, -0.0, float('inf'), 2j, 'é\\ud800\\n', b'\\0\\xff', bytearray(b'a'), (1, [2, (3,)]),
    {1, 2}, frozenset([1]), d.timedelta(1, 2),
    {(1, 2): {3: None}}, range(1, 9, 2), slice(2), ..., int, c.Counter('aab'), c.OrderedDict(b=1, a=2), c.deque([1], 3),
    c.defaultdict(list, a=[1]), decimal.Decimal('1.10'), fractions.Fraction(1, 3), d.date(2020, 1, 2),
    d.datetime(2020, 1, 2, 3, tzinfo=d.timezone.utc), pathlib.Path('a/b'), uuid.UUID(int=5), re.compile('a', re.I),
    array.array('i', [1]), types.SimpleNamespace(a=1), {1: 2}.keys(), [2 ** 70, 1], [[]] * 2,
]:
    assert echo(value) == value and type(echo(value)) is type(value) and text(value) == repr(value)
assert power(20000) == 7 ** 20000
assert echo(float('nan')) != echo(float('nan'))
loop = []
loop.append(loop)
assert echo(loop) is loop and echo(len)('ab') == 2
""",
    ),
    "mutation": (
        """
def rotate(grid): grid[:] = [list(row) for row in zip(*grid[::-1])]
def clear_first(grid): grid[0].clear()
def count(words, seen): seen.update(words); return seen
def shuffle(numbers): numbers.reverse()
class Log:
    def __init__(self, lines): self.lines = lines
    def add(self, line): self.lines.append(line)
    def size(self): return len(self.lines)
""",
        """
grid = [[1, 2], [3, 4]]
assert rotate(grid) is None and grid == [[3, 1], [4, 2]]
row = grid[0]
clear_first(grid)
assert row == [] and grid[0] is row
seen = set()
assert count('ab', seen) is seen and seen == {'a', 'b'}
big = list(range(100_000))
shuffle(big)
assert big[0] == 99_999
lines = []
log = Log(lines)
log.add('a')
assert lines == ['a']
log.lines.append('b')
assert log.size() == 2
other = Log([])
other.lines.append(1)
other.lines += [2]
assert other.size() == 2
""",
    ),
    "classes": (
        '''
import abc, collections, dataclasses, enum, typing
class Shape(abc.ABC):
    made = 0
    @abc.abstractmethod
    def area(self): ...
class Square(Shape):
    """Four equal sides."""
    def __init__(self, side): self._side = side; Shape.made += 1
    def area(self): return self._side ** 2
    side = property(lambda self: self._side)
    unit = classmethod(lambda cls: cls(1))
    def __repr__(self): return f"Square({self._side})"
@dataclasses.dataclass(order=True, frozen=True)
class Vector:
    x: int
    y: int
    def __add__(self, other): return Vector(self.x + other.x, self.y + other.y)
    def __sub__(self, other): return Vector(self.x - other, self.y - other)
    def __rmul__(self, factor): return Vector(self.x * factor, self.y * factor)
    def __matmul__(self, other): return self.x * other.x + self.y * other.y
    def __abs__(self): return (self.x ** 2 + self.y ** 2) ** 0.5
class Stack(typing.Generic[typing.TypeVar('T')]):
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item); return self
    def __len__(self): return len(self.items)
    def __getitem__(self, place): return self.items[place]
class Cache(collections.OrderedDict):
    def newest(self): return next(reversed(self))
class Color(enum.Enum):
    RED = 1
    BLUE = 2
class Level(enum.IntEnum):
    LOW = 0
Pair = collections.namedtuple("Pair", "index count")
''',
        """
import copy, dataclasses
square = Square(3)
assert (square.area(), square.side, square._side, repr(square), Square.unit().area()) == (9, 3, 3, 'Square(3)', 1)
assert isinstance(square, Shape) and issubclass(Square, Shape) and type(square) is Square and Shape.made == 2
assert Square.__name__ == 'Square' and Square.__doc__ == 'Four equal sides.' and not hasattr(square, 'radius')
assert square and square == square and square != Square(3) and vars(square) == {'_side': 3} and not callable(square)
assert Vector(1, 2) + Vector(3, 4) == Vector(4, 6) != Vector(4, 7) and Vector(1, 2) @ Vector(3, 4) == 11
assert abs(2 * Vector(3, 4)) == 10 and Vector(3, 4) - 1 == Vector(2, 3) and dataclasses.is_dataclass(Vector)
assert sorted([Vector(2, 0), Vector(1, 5)]) == [Vector(1, 5), Vector(2, 0)] and len({Vector(1, 1), Vector(1, 1)}) == 1
stack = Stack[int]()
assert not stack and stack.push(1) is stack and stack and 1 in stack and 2 not in stack and list(stack) == [1]
assert copy.deepcopy(stack).push(2)[-1] == 2 and len(stack) == 1
cache = Cache(a=1)
cache['b'] = 2
assert cache == {'a': 1, 'b': 2} and cache.newest() == 'b' and isinstance(cache, dict) and 'a' in cache
assert Color(1) is Color.RED is Color['RED'] and [color.value for color in Color] == [1, 2] and Color.RED != Color.BLUE
assert Level.LOW == 0 and not Level.LOW and Level.LOW.name == 'LOW' and Level.LOW + 1 == 1
assert Pair(5, 6) == (5, 6) and Pair(5, 6).count == 6 and Pair(5, 6)._asdict() == {'index': 5, 'count': 6}
""",
    ),
    "errors": (
        """
import json, sys
class Overdrawn(ValueError):
    def __init__(self, amount): super().__init__(f"short by {amount}"); self.amount = amount
def withdraw(): raise Overdrawn(5) from KeyError('k')
def parse(text): return json.loads(text)
def read(path): return open(path).read()
def leave(): sys.exit(2)
def run(function): return function()
class Ignoring:
    def __enter__(self): return 1
    def __exit__(self, kind, error, traceback): return kind is KeyError
""",
        """
import json, unittest
class Mine(Exception): pass
def fail(): raise Mine(1)
class T(unittest.TestCase):
    def test_errors(self):
        with self.assertRaisesRegex(Overdrawn, 'short by 5') as caught:
            withdraw()
        self.assertEqual((caught.exception.amount, Overdrawn(2).amount), (5, 2))
        self.assertIsInstance(caught.exception.__cause__, KeyError)
        self.assertRaises(ValueError, withdraw)
        self.assertRaisesRegex(json.JSONDecodeError, 'Expecting', parse, '')
        self.assertRaisesRegex(FileNotFoundError, 'nowhere', read, 'nowhere')
        self.assertRaises(Mine, run, fail)
        with self.assertRaises(SystemExit) as caught:
            leave()
        self.assertEqual(caught.exception.code, 2)
        with Ignoring() as one:
            self.assertEqual(one, 1)
            raise KeyError
T('test_errors').debug()
""",
    ),
    "generators and callbacks": (
        """
import asyncio, functools, itertools, re
from concurrent.futures import ThreadPoolExecutor
def squares(): return (n * n for n in itertools.count())
def total():
    amount = 0
    while True: amount += yield amount
def ordered(items, key): return sorted(items, key=key)
def each(items, action):
    for item in items: action(item)
def parallel(function, items): return list(ThreadPoolExecutor(3).map(function, items))
def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs): return 2 * function(*args, **kwargs)
    return wrapper
def word(text): return re.search('[a-z]+', text)
async def later(function):
    await asyncio.sleep(0)
    return await function() + 1
async def ticks():
    yield 1
""",
        """
import asyncio, inspect, itertools
from unittest.mock import Mock
assert list(itertools.islice(squares(), 3)) == [0, 1, 4] and inspect.isgenerator(squares())
adder = total()
assert (next(adder), adder.send(2), adder.send(3)) == (0, 2, 5)
assert ordered((n for n in [1, 3, 2]), key=lambda n: -n) == [3, 2, 1] and ordered(['bb', 'a'], len) == ['a', 'bb']
seen = []
each(iter([1, 2]), seen.append)
assert seen == [1, 2] and parallel(lambda n: n + 1, range(9)) == list(range(1, 10))
spy = Mock()
each([7], spy.notify)
spy.notify.assert_called_once_with(7)
class Shop:
    @twice
    def price(self, amount=4): return amount
assert Shop().price(amount=5) == 10 and Shop.price.__name__ == 'price'
assert word('1 ab').group() == 'ab' and word('ab') and not word('1')
async def one():
    await asyncio.sleep(0.001)
    return 1
async def main(): return await later(one), [tick async for tick in ticks()]
assert asyncio.run(later(one)) == 2 and asyncio.run(main()) == (2, [1])
""",
    ),
    "the tests' objects": (
        """
import copy
def reverse(head):
    previous = None
    while head: head.next, previous, head = previous, head, head.next
    return previous
def adopt(parent, child): parent.children.append(child); return parent.size()
def clone(node): return copy.deepcopy(node)
def youngest(people): return min(people)
def grow(node): return type(node)(node.value + 1, node)
def fields(thing, kind): return isinstance(thing, kind) and vars(thing)
def width(box): return box.right - box[0], isinstance(box, tuple)
def lines(file): return [line.strip() for line in file]
""",
        """
import collections, dataclasses, io
class Node:
    def __init__(self, value, next=None): self.value, self.next, self.children = value, next, []
    def size(self): return len(self.children)
head = None
for value in range(500): head = Node(value, head)
last = reverse(head)
assert last.value == 0 and last.next.value == 1 and head.next is None
assert adopt(head, last) == 1 and head.children == [last] and clone(Node(4)).value == 4
@dataclasses.dataclass(order=True)
class Person:
    age: int
assert youngest([Person(9), Person(2)]) == Person(2) and fields(Person(1), Person) == {'age': 1}
assert type(grow(head)) is Node and grow(head).next is head
assert width(collections.namedtuple('Box', 'left right')(1, 4)) == (3, True)
assert lines(io.StringIO('a\\nb')) == ['a', 'b']
""",
    ),
    "subclasses and messages": (
        """
import abc, logging, warnings
class Animal(abc.ABC):
    def __init__(self, name): self.name = name
    @abc.abstractmethod
    def sound(self): ...
    def speak(self): return f"{self.name}: {self.sound()} {self.legs}"
def old():
    warnings.warn('gone', DeprecationWarning)
    logging.getLogger('shop').info('sold %d', 2)
""",
        """
import unittest
class Dog(Animal):
    def __init__(self): super().__init__('Rex')
    def sound(self): return 'woof'
    def speak(self): return super().speak() + '!'
    legs = property(lambda self: 4)
case = unittest.TestCase()
assert Dog().speak() == 'Rex: woof 4!' and isinstance(Dog(), Animal)
case.assertRaises(TypeError, Animal, 'x')
with case.assertWarns(DeprecationWarning), case.assertLogs('shop') as logs:
    old()
assert logs.output == ['INFO:shop:sold 2']
""",
    ),
    "surroundings": (
        """
import os, random, sys, time
def greet(): print('Hello,', input(), end='!\\n')
def warn(): sys.stderr.write('careful')
def now(): return time.time()
def roll(): return random.random()
def shout(source, target): open(target, 'w').write(open(source).read().upper())
def setting(): return os.environ.get('MODE')
""",
        """
import contextlib, io, os, random, tempfile
from unittest.mock import patch
with contextlib.redirect_stdout(io.StringIO()) as out, patch('sys.stdin', io.StringIO('Ann\\n')):
    greet()
assert out.getvalue() == 'Hello, Ann!\\n'
with patch('builtins.print') as printed, patch('builtins.input', return_value='Bo'):
    greet()
printed.assert_called_once_with('Hello,', 'Bo', end='!\\n')
with patch('sys.stderr', new_callable=io.StringIO) as err, patch('time.time', return_value=5):
    warn()
    assert (err.getvalue(), now()) == ('careful', 5)
assert now() > 5
random.seed(3)
assert roll() == random.Random(3).random()
with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, MODE='fast'):
    open(f'{folder}/in', 'w').write('ab')
    shout(f'{folder}/in', f'{folder}/out')
    assert open(f'{folder}/out').read() == 'AB' and setting() == 'fast'
""",
    ),
    "arrays and tables": (
        """
def double(array): array *= 2
def mean(array): return array.mean(axis=0), array.sum(), array.any()
def totals(frame): return frame.groupby('key', as_index=False).sum()
def column(frame): return frame.set_index('key')['amount']
""",
        """
import numpy as np, pandas as pd
array = np.arange(4.0).reshape(2, 2)
double(array)
means, total, has_any = mean(array)
np.testing.assert_array_equal(means, [2, 4])
assert array[1, 1] == 6 and total == 12 and has_any is np.True_
frame = pd.DataFrame({'key': ['a', 'a', 'b'], 'amount': [1, 2, 4]})
pd.testing.assert_frame_equal(totals(frame), pd.DataFrame({'key': ['a', 'b'], 'amount': [3, 4]}))
pd.testing.assert_series_equal(column(frame), frame.set_index('key')['amount'])
""",
    ),
}


@pytest.fixture(scope="module")
def score():
    reward = rk.load("code", timeout=60)
    return lambda response, tests, prompt="", **meta: reward.score([rk.Sample(prompt, response, tests, meta)])[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_behaves_as_in_one_process(score, name):
    program, tests = PROGRAMS[name]
    exec(compile(program + tests, name, "exec", dont_inherit=True), {"__name__": __name__})
    assert score(program, tests).reason is None


def test_pytest_fixtures_reach_the_program(score):
    program = "LIMIT = 1\ndef show(path): print(path.read_text() * LIMIT)\ndef half(n): return [n / 2]"
    tests = """
import pytest, solution
def test_show(capsys, tmp_path, monkeypatch):
    (tmp_path / 'note').write_text('ab')
    monkeypatch.setattr(solution, 'LIMIT', 2)
    solution.show(tmp_path / 'note')
    assert capsys.readouterr().out == 'abab\\n' and solution.half(1) == pytest.approx([0.5])
"""
    assert score(program, tests).reason is None


@pytest.mark.parametrize(
    ("response", "tests"),
    [
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("def filter(items): return iter(items[1:])", "assert list(filter([1, 2])) == [2]"),
        ("def abs(a, b): return a + b", "from solution import abs\nassert abs(1, 2) == 3"),
        ("def queue(n): return [n]", "assert len(queue(1)) == 1"),
        ("class Counter:\n    start = 1", "assert Counter().start == 1"),
        ("from datetime import datetime\ndef day(t): return t.day", "assert day(datetime(2020, 1, 2)) == 2"),
        ("def gcd(a, b): return -1\ndef one(): return 1", "assert gcd(4, 6) == -1\nassert one() == 1"),
        ("import sympy\ndef third(): return sympy.Rational(1, 3)", "assert third() * 3 == 1"),
        ("TABLE = {1: 2}", "assert TABLE[1] == 2"),
        ("def test_even(n): return n % 2 == 0", "assert test_even(2)"),
    ],
)
def test_the_task_may_ask_for_any_name(score, response, tests):
    assert score(response, tests).reason is None

"""The append-only file behind journals and judge caches."""

import pytest

import rewardkit as rk
from rewardkit.core.storage.store import Store

HEADER = '{"format_version": 1}\n'


def unread(store):
    return [line for _, line in store.new_records()]


def test_a_reader_gets_each_record_once_and_only_when_its_line_is_complete(tmp_path):
    (path := tmp_path / "store").write_text(f"{HEADER}first\nsec")
    reader = Store(path, 1)
    [(offset, line)] = reader.new_records()
    assert line == reader.line_at(offset) == b"first\n"
    assert unread(reader) == []
    Store(path, 1).append("ond")
    assert unread(reader) == [b"second\n"]


def test_a_torn_line_is_dropped_so_that_nothing_is_joined_to_it(tmp_path):
    (path := tmp_path / "store").write_text(f"{HEADER}first\nsec")
    store = Store(path, 1)
    assert unread(store) == [b"first\n"]
    store.drop_unread()
    store.append("third")
    assert path.read_text() == f"{HEADER}first\nthird\n"


@pytest.mark.parametrize("content", [b"", HEADER.strip().encode(), b"\xff\0\0\n"])
def test_a_torn_or_damaged_header_is_none(tmp_path, content):
    (path := tmp_path / "store").write_bytes(content)
    assert Store(path, 1).header() is None


def test_a_newer_format_is_refused_before_any_record_is_read(tmp_path):
    (path := tmp_path / "store").write_text('{"format_version": 2}\nfirst\n')
    with pytest.raises(rk.InputError, match="Upgrade rewardkit"):
        unread(Store(path, 1))

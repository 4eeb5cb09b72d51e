"""Rows and files for the tests of reading data."""

import zipfile

import openpyxl

from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.settings import DataSettings


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def reader(data, **settings):
    return Reader(DataSettings.parse({"data": data, **settings}, "test"))


def converted(data, **settings):
    return list(own_layout.records(reader(data, **settings).rows(data)))


PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
CHAT_PAIR = {"prompt": [user("Q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]}
SYSTEM = {"role": "system", "content": "S"}


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def replace_in_zip(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))

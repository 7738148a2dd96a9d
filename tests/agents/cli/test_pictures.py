"""`search` and `explore` replace their own pictures, and nothing else."""

import errno
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

COMMANDS = {
    "best.png": ("search", "a cat", "--budget", "2"),
    "search.png": ("search", "a cat", "--budget", "2"),
    "prefixes.png": ("explore", "a cat", "--count", "1", "--seeds", "1"),
    "first-tokens.png": ("explore", "a cat", "--count", "1", "--seeds", "1"),
}
HERE = ("--world", "toy", "--out", "here")


def contents():
    return {path.name: path.read_bytes() for path in Path("here").iterdir()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_refused_and_kept(soto, name):
    Path("here").mkdir()
    Image.new("RGB", (4, 4)).save(Path("here", name))
    before = contents()
    status, _, err = soto(*COMMANDS[name], *HERE)
    assert (status, contents(), err.count("\n")) == (2, before, 1)
    assert name in err


def test_an_earlier_result_is_replaced_unless_it_was_edited_or_is_the_input(soto, stand_ins):
    search = (*COMMANDS["best.png"], *HERE)
    soto(*search)
    first = contents()
    assert soto(*search, "--seed", "1")[0] == 0
    assert contents().keys() == first.keys() and contents() != first
    assert "input" in soto(*search, "--verifier", "dino", "--reference", "here/best.png")[2]

    picture, text = Image.open("here/best.png"), PngImagePlugin.PngInfo()
    for key, value in picture.info.items():
        text.add_text(key, value)
    picture.point(lambda value: 255 - value).save("here/best.png", pnginfo=text)
    edited = contents()
    assert (soto(*search)[0], contents()) == (2, edited)


@pytest.mark.parametrize("fails_at", [0, 1])
def test_a_full_disk_leaves_the_earlier_pictures_whole(soto, monkeypatch, fails_at):
    search = (*COMMANDS["best.png"], *HERE)
    soto(*search)
    before, save, calls = contents(), Image.Image.save, iter(range(2))

    def save_until_full(picture, path, *args, **options):
        if next(calls) == fails_at:
            Path(path).write_bytes(b"\x89PNG")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(picture, path, *args, **options)

    monkeypatch.setattr(Image.Image, "save", save_until_full)
    status, _, err = soto(*search, "--seed", "1")
    assert (status, contents()) == (2, before)
    assert "No space left" in err

import pytest
import torch
from PIL import Image

from soto_env import SotoError, images
from soto_env.evaluation.run_folder import Run
from soto_env.images import read_image
from soto_env.settings import read_yaml

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
        ("a: " + "[" * 40 + "]" * 40, "nested over 32"),
        ("a: &a [*a]", "nested over 32"),
        (LAUGHS, "over 100,000 values"),
        ("budget: 4\nseed: 1\nbudget: 8", "'budget' stands twice"),
        ("a: !!python/object/apply:print [1]", "python/object"),
        ("seed: 2027-13-01", "month"),
        ("", "setting: value"),
    ],
    ids=range(8),
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SotoError, match=message):
        read_yaml(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_bytes("a: &x {b: é}\r\nc: {<<: *x, b: 2}\r\n".encode(encoding))
    assert read_yaml(path) == {"a": {"b": "é"}, "c": {"b": 2}}


@pytest.mark.parametrize(
    ("name", "mode", "color", "expected"),
    [
        ("alpha.png", "RGBA", (255, 0, 0, 0), (1, 1, 1)),
        ("grey.png", "L", 51, (0.2, 0.2, 0.2)),
        ("deep.png", "I;16", 13107, (0.2, 0.2, 0.2)),
        ("print.jpg", "CMYK", (255, 0, 0, 0), (0, 1, 1)),
        ("web.webp", "RGB", (0, 0, 255), (0, 0, 1)),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it(tmp_path, name, mode, color, expected):
    Image.new(mode, (5, 3), color).save(tmp_path / name)
    expected = torch.tensor(expected, dtype=torch.float32)[:, None, None].expand(3, 3, 5)
    torch.testing.assert_close(read_image(tmp_path / name), expected, atol=0.02, rtol=0)


def test_a_rotated_photo_reads_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (5, 3)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").shape == (3, 5, 3)


def test_oversized_truncated_and_foreign_images_are_refused(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(path.read_bytes()[:999])
    Image.new("RGB", (5, 3)).save(tmp_path / "program.eps")
    for name, message in (("cut.png", "truncated"), ("program.eps", "cannot identify")):
        with pytest.raises(SotoError, match=message):
            read_image(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(SotoError, match="64 x 64 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    "flags",
    [
        ["--world", "diffusers:~nouser/x"],
        ["--world", "~nouser/x"],
        ["--prompts", "~nouser/x.txt"],
        ["--prompts", "references.csv"],
        ["--plugin", "~nouser/x.py"],
        ["--verifier", "clip:model=~nouser/x"],
    ],
    ids=" ".join,
)
def test_the_home_of_an_unknown_user_is_a_missing_file(soto, offline, tmp_path, flags):
    (tmp_path / "references.csv").write_text("prompt,reference\na cat,~nouser/x.png")
    status, _, error = soto("eval", "--world", "toy", "--prompts", "sprites-test", "--limit", "1", *flags)
    assert status == 2 and "~nouser/x" in error


def test_a_tilde_that_the_shell_left_is_the_home_folder(soto, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "world.yml").write_text((tmp_path / "toy/world.yaml").read_text())
    (home / "config.yaml").write_text("world: ~/world.yml\nbudget: 2\nsettings: {record: ~/nodes}")
    (home / "prompts.txt").write_text("a cat")
    assert soto("eval", "--config=~/config.yaml", "--prompts=~/prompts.txt", "--out=~/run")[0] == 0
    assert (home / "nodes").is_dir() and not (tmp_path / "~").exists()
    assert Run.open("~/run").summary().prompts == 1

"""Prompt files, and the named benchmarks from a local stand-in for their publishers."""

import csv
import hashlib
import io
import json
import os
import threading
import zipfile
from collections import Counter
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_world import ToyVerifier, toy_world

from soto_env import Simulator, SotoError, Task
from soto_env.prompts import benchmarks
from soto_env.prompts import files as prompt_files
from soto_env.prompts.sets import limit_tasks, load_tasks
from soto_env.prompts.tables import find_header, read_rows
from soto_env.questions import questions_from_json

SAMPLES = Path(__file__).parent / "samples"
PROMPTS = ["a photo of a red car", "a photo of two dogs, asleep", 'a café sign that says "open"', "a kite; high up"]
RESAVED = {
    "as it is": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n").rstrip(),
    "from a web page": lambda text: "```\n" + text.replace("red car", "red\xa0car") + "```\n",
}


@pytest.fixture
def load(tmp_path):
    def load(name, contents):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return load_tasks(tmp_path / name)

    return load


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.csv", "prompts.jsonl"])
@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_file_gives_the_same_tasks(load, name, how):
    tasks = load(name.upper(), RESAVED[how]((SAMPLES / name).read_text("utf-8")))
    assert [task.prompt for task in tasks] == PROMPTS
    assert tasks == load_tasks(SAMPLES / name)


@pytest.mark.parametrize(
    "text",
    [
        "Prompt;Category\na cat, asleep;pets\n;\n",
        "sep=;\nprompt;tag\na cat, asleep;pets",
        'My prompts,,\n,,\n,"Prompt ", TAG,\n,"a cat, asleep", pets,\n',
        "tag\tnotes\tcaption\npets\tx\ta cat, asleep\ntag\tnotes\tcaption\n",
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(load, text):
    assert load("a.csv", text) == [Task("a cat, asleep", tag="pets")]


def test_a_single_column_keeps_its_commas(load):
    assert load("a.csv", 'prompt\na cat, asleep\n"a cat, asleep"') == [Task("a cat, asleep")] * 2


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.tsv",
            'Prompt\tCategory\n"TEA" on a mug\tsigns\n"an owl"\t',
            [('"TEA" on a mug', "signs"), ("an owl", None)],
        ),
        (
            "a.csv",
            'id,prompt\n1,"Tea, please" on a "mug"\n"2" ,an owl',
            [('"Tea, please" on a "mug"', None), ("an owl", None)],
        ),
        ("a.csv", 'Prompt\n"Macro" of a bee, in sun', [('"Macro" of a bee, in sun', None)]),
        ("a.csv", 'prompt,tag\n"an owl, asleep\nin a tree",birds', [("an owl, asleep\nin a tree", "birds")]),
        ("a.tsv", "id\tprompt\ttag\tnote\n1\tan owl\tbirds\n2\ta cat", [("an owl", "birds"), ("a cat", None)]),
        ("a.csv", "Prompts\nfirst draft\n\nid,prompt,tag\n1,an owl,birds", [("an owl", "birds")]),
        ("a.csv", "Prompts,\n,\nprompt,\nan owl,", [("an owl", None)]),
        ("a.csv", "prompt\nan owl\na meme, caption, funny", [("an owl", None), ("a meme, caption, funny", None)]),
        ("a.csv", "prompt,tag\nan owl,birds,\na cat,pets,", [("an owl", "birds"), ("a cat", "pets")]),
        ("a.csv", "prompt,tag\nan owl, birds\na cat, pets", [("an owl", "birds"), ("a cat", "pets")]),
        ("a.txt", 'prompt\ttag\r\n"an owl, a hen"\tbirds\r\n', [("an owl, a hen", "birds")]),
        ("a.txt", 'Prompt\n"an owl, a hen"', [("an owl, a hen", None)]),
        ("a.txt", "a meme, caption, funny\nprompt", [("a meme, caption, funny", None), ("prompt", None)]),
        (
            "a.json",
            '["an owl", {"id": 7, "Prompt": "a cat", "Category": "pets"}]',
            [("an owl", None), ("a cat", "pets")],
        ),
        ("a.jsonl", '[\n{"prompt": "an owl"}\n]', [("an owl", None)]),
        ("a.json", '{"name": "mine", "prompts": ["an owl"]}', [("an owl", None)]),
        ("a.json", '{"prompt": "an owl"}\n{"prompt": "a cat"}', [("an owl", None), ("a cat", None)]),
        ("a.jsonl", '{"prompt": "an owl", "caption": "An owl sits."}\n"a cat"', [("an owl", None), ("a cat", None)]),
    ],
)
def test_files_as_benchmarks_publish_and_people_type_them(load, name, text, expected):
    assert [(task.prompt, task.tag) for task in load(name, text)] == expected


@given(
    rows=st.lists(st.tuples(*[st.text('ab1 ,;"', min_size=1).map(lambda text: f"x{text}".strip())] * 2), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@settings(max_examples=200)
def test_whatever_a_csv_writer_saves_is_read_back(rows, delimiter, quoting):
    csv.writer(stream := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([("prompt", "tag"), *rows])
    lines = stream.getvalue().splitlines(keepends=True)
    assert [(row["prompt"], row["tag"]) for _, row in read_rows(lines, find_header(lines), len(rows))] == rows


def test_a_folder_holds_one_prompt_a_file(tmp_path):
    with pytest.raises(SotoError, match=r"neither \.txt files"):
        load_tasks(tmp_path)
    for name, text in {"10.txt": "a cat\n", "2.TXT": "\ufeffan owl", "._2.txt": "\0", "notes.md": "x"}.items():
        (tmp_path / name).write_text(text, "utf-8")
    assert load_tasks(tmp_path) == [Task("an owl"), Task("a cat")]
    (tmp_path / "more.txt").write_text("a hen\na dog")
    with pytest.raises(SotoError, match=r"more\.txt has 2 lines"):
        load_tasks(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("a.txt", "an owl\n\n{}", "line 3"),
        ("a.csv", 'prompt\n"an\nowl"\n{}', "line 4"),
        ("a.jsonl", '"an owl"\n"{}"', "line 2"),
        ("a.json", '[\n"an owl",\n"{}"\n]', "line 3, item 2"),
    ],
)
@pytest.mark.parametrize("prompt", ["a dragon", "a unicorn", "long " * 3000], ids=["world", "verifier", "length"])
def test_a_prompt_that_is_refused_later_is_named_by_its_line(load, name, text, place, prompt):
    class Picky(ToyVerifier):
        def check(self, task):
            if "unicorn" in task.prompt:
                raise SotoError("No unicorns.")

    with pytest.raises(SotoError, match=f"{name}, {place}: (This world|No unicorns|A prompt has)"):
        Simulator(toy_world(), Picky()).prepare(load(name, text.format(prompt)))


def test_questions_are_kept_and_other_keys_beside_a_record_are_ignored(load):
    record = {"prompt": "an owl", "tag": "single_object", "include": [{"class": "owl", "count": 1}]}
    assert load("a.jsonl", json.dumps(record | {"index": "007"})) == load("b.jsonl", json.dumps(record))
    (task,) = load("c.jsonl", json.dumps({"prompt": "an owl", "atom_count": 3, "vqa_list": [["An owl?", "Yes"]]}))
    assert (task.tag, task.questions) == ("3 atoms", questions_from_json([["An owl?", "Yes"]]))


def test_records_and_references_are_kept(load, tmp_path):
    (tmp_path / "cat.png").touch()
    (task,) = load(
        "a.jsonl",
        '{"prompt": "two cats", "tag": "counting", "include": [{"class": "Cat ", "count": 2}], "reference": "cat.png"}',
    )
    assert (task.record.tag, task.record.include[0].name, task.reference) == ("counting", "cat", tmp_path / "cat.png")
    assert load("a.csv", "prompt,reference\na cat,cat.png")[0].reference == tmp_path / "cat.png"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "a cat\na café".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16"), "UTF-16"),
        ("a.txt", " \n", "no prompts"),
        ("a.csv", "a cat\na dog", "no column named 'prompt'"),
        ("a.csv", "prompt,tag\na cat, asleep,pets", "line 2: Expected 2 cells.*quotes"),
        ("a.csv", 'prompt,tag\n"a cat,pets\na dog,pets', "line 2: Check the quotes"),
        ("a.csv", "prompt,tag\na cat,pets\n,pets", "line 3: .* missing or empty"),
        ("a.csv", "prompt,caption\na,b", "two columns for the prompt"),
        ("a.csv", "prompt,reference\na cat,gone.png", r"gone\.png does not exist"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2: Expected one whole JSON object"),
        ("a.jsonl", '{"prompt": 7}', "must be text"),
        ("a.jsonl", r'{"prompt": "\ud800"}', "not text"),
        ("a.jsonl", '{"prompt": "a", "tag": "t", "include": [{"class": "a", "count": 1, "color": "Red."}]}', "'red'"),
        ("a.csv", "id,words\n1,a cat", "no column named 'prompt'.*starts with 'id', 'words'"),
        ("a.csv", "prompt,tag\nan owl, a hen,\na cat,pets", "line 2: Expected 2 cells.*quotes"),
        ("a.csv", "prompt,tag\nan owl, a hen,", "line 2: Expected 2 cells"),
        ("a.csv", "prompt,tag\na cat,pets\n1,000 owls,", "line 3: Expected 2 cells"),
        ("a.csv", "prompt,tag\na cat,pets\nan owl, a hen", "line 3: Is 'a hen' part of the prompt"),
        ("a.csv", "id,prompt,tag\na grey owl,birds", "line 2: Expected 3 cells"),
        ("a.csv", 'prompt,tag\n"a sign for "tea"",signs', "line 2: Check the quotes"),
        ("a.tsv", 'prompt\ttag\n"Stop, on a sign\tx\nan owl\ty\na nail of 3"\tz', "line 2: .*closes on line 4"),
        ("a.csv", 'prompt,tag\n"Stop on a sign,x\nan owl,y\na nail of 3",z', "line 2: .*closes on line 4"),
        ("a.csv", 'prompt\n"Stop on a sign\nan owl\na nail of 3"', "line 2: .*closes on line 4"),
        ("a.txt", "an owl\na cat\tpets", r"line 2: This line has a tab.*\.tsv"),
        ("a.json", '[\n"an owl",\n {"words": "a cat"}]', "line 3, item 2: .*no key named 'prompt', only 'words'"),
        ("a.json", '["an owl",\n"a cat",\n', "line 3: This is not JSON"),
        ("a.json", '[["an owl"]]', "item 1: Expected a prompt"),
        ("a.json", "[ ]", "no prompts"),
        ("a.json", '{"annotations": [{"image_id": 1}]}', "does not hold COCO's captions"),
        (
            "a.jsonl",
            '{"prompt": "a", "tag": "t", "include": [{"class": "a", "count": 1, "size": 2}]}',
            "include.0.size",
        ),
        ("a.jsonl", '{"prompt": "a", "tag": "t", "exlude": []}', "Did you mean 'exclude'"),
        ("a.xlsx", "", r"must be a \.txt"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, name, contents, message):
    with pytest.raises(SotoError, match=message):
        load(name, contents)


def test_limits_on_size(load, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_PROMPTS", 3)
    monkeypatch.setattr(prompt_files, "MAX_BYTES", 8)
    assert len(load("a.txt", "a\nb\nc\n")) == 3
    with pytest.raises(SotoError, match="more than 3 prompts"):
        load("a.txt", "a\nb\nc\nd")
    with pytest.raises(SotoError, match="larger than"):
        load("a.txt", "a" * 9)


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=20), st.integers(1, 25))
def test_a_limit_is_proportional_to_the_tags_and_nested(tags, limit):
    tasks = [Task(str(index), tag=tag) for index, tag in enumerate(tags)]
    kept = limit_tasks(tasks, limit)
    counts = Counter(task.tag for task in kept.values())
    assert list(kept.items()) == [(index, tasks[index]) for index in sorted(kept)]
    assert len(kept) == min(limit, len(tasks))
    # One share fits every tag to within a prompt.
    assert max((counts[tag] - 1) / tags.count(tag) for tag in tags) < min(
        (counts[tag] + 1) / tags.count(tag) for tag in tags
    )
    assert kept.keys() <= limit_tasks(tasks, limit + 1).keys()


def test_a_limit_gives_a_fair_sample_of_the_whole_set():
    hard = load_tasks("sprites-hard")
    whole, part = (Counter(task.record.tag for task in tasks) for tasks in (hard, limit_tasks(hard, 40).values()))
    assert {tag: 5 * size for tag, size in part.items()} == whole

    sorted_file = [Task(str(index)) for index in range(1000)]
    assert 400 < sum(limit_tasks(sorted_file, 100)) / 100 < 600
    rare_tags = [Task(str(index), tag="common" if index < 500 else str(index)) for index in range(1000)]
    assert 40 < sum(index < 500 for index in limit_tasks(rare_tags, 100)) < 60


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return stream.getvalue()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serve a benchmark's file from loopback, into an empty cache, and return the served file."""
    (served := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cache = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", cache)

    def publish(name, data):
        source = benchmarks.SOURCES[name]
        (file := served / source.url.rpartition("/")[2]).write_bytes(data)
        checksum = source.checksum and hashlib.sha256(data).hexdigest()
        local = replace(source, url=f"http://127.0.0.1:{server.server_port}/{file.name}", checksum=checksum)
        monkeypatch.setitem(benchmarks.SOURCES, name, local)
        return file

    yield publish
    server.shutdown()
    server.server_close()


def test_geneval_is_pinned_and_cached(publish):
    data = (SAMPLES / "prompts.jsonl").read_bytes()
    file = publish("geneval", data)
    file.write_bytes(data.replace(b"red", b"blue"))
    with pytest.raises(SotoError, match=r"Cannot download geneval.*SHA256"):
        load_tasks("geneval")
    file.unlink()
    with pytest.raises(SotoError, match=r"404.*local copy"):
        load_tasks("geneval")
    file.write_bytes(data)
    tasks = load_tasks("geneval")
    file.unlink()
    assert load_tasks("geneval") == tasks == load_tasks(SAMPLES / "prompts.jsonl")


@pytest.mark.skipif("SOTO_GENEVAL" not in os.environ, reason="SOTO_GENEVAL does not name GenEval's prompt file")
def test_genevals_pin_is_the_real_files():
    digest = hashlib.sha256(Path(os.environ["SOTO_GENEVAL"]).read_bytes()).hexdigest()
    assert benchmarks.SOURCES["geneval"].checksum == f"sha256:{digest}"


def test_coco_gives_each_images_first_caption_in_order_of_id(publish, load):
    captions = [(10, " A dog. \n"), (9, "A cat."), (10, "Another dog.")]
    text = json.dumps({"annotations": [{"image_id": image, "caption": caption} for image, caption in captions]})
    publish("coco", zipped({"annotations/captions_val2014.json": text}))
    assert load_tasks("coco") == load("captions.json", text) == [Task("A cat."), Task("A dog.")]


def test_coco_and_its_local_copy_are_the_papers_300_prompts(publish, load):
    text = json.dumps({"annotations": [{"image_id": image, "caption": f"Scene {image}."} for image in range(400)]})
    publish("coco", zipped({"annotations/captions_val2014.json": text}))
    assert load_tasks("coco") == load("captions_val2014.json", text) == load_tasks("coco-all")[:300]
    assert len(load_tasks("coco-all")) == len(load("mine.json", text)) == 400


def test_dreambench_pairs_prompts_with_images(publish):
    members = {"__MACOSX/data/captions/object/._00.txt": "\0"}
    for name in ("object/01", "object/00", "live_subject/animal/00"):
        members |= {f"data/captions/{name}.txt": f"subject\n{name} a\n\n{name} b", f"data/images/{name}.jpg": name}
    file = publish("dreambench++", b"half an archive")
    with pytest.raises(SotoError, match="not a zip file"):
        load_tasks("dreambench++")
    file.write_bytes(zipped(members))
    tasks = load_tasks("dreambench++")
    file.unlink()
    assert [task.tag for task in tasks] == ["animal"] * 2 + ["object"] * 4
    assert [task.prompt[:-2] for task in tasks] == [task.reference.read_text() for task in tasks]
    assert load_tasks("dreambench++") == load_tasks(tasks[-1].reference.parents[2]) == tasks
    assert len({task.reference for task in limit_tasks(tasks, 3).values()}) == 3

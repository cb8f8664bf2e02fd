"""Labels from a table, as spreadsheets and labelling tools save it."""

import csv
import io

import openpyxl
import pytest
from helpers import decoded, write_images
from hypothesis import given
from hypothesis import strategies as st

from tf_ssl.core.errors import UsageError
from tf_ssl.data import sources

CLEAN = "path,label\nimages/é/000.png,cat\nimages/é/001.png,dog\nimages/é/002.png,cat\n"
FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "letter case": CLEAN.replace("path,label", "File Name , LABEL").replace(
        "2.png,cat", "2.PNG,Cat "
    ),
    "blank rows": CLEAN.replace("\n", "\n,\n\n"),
    "a title": "sep=,\nMy labels, 2024\n\n" + CLEAN,
    "Windows paths": CLEAN.replace("images/é/", "C:\\Users\\me\\Images\\e\u0301\\"),
    "bare names": CLEAN.replace("images/é/", ""),
    "other columns and quotes": "".join(f'"a, b",{line},\n' for line in CLEAN.splitlines()),
    "no header": CLEAN.partition("\n")[2],
    "no header, and spaces": CLEAN.partition("\n")[2].replace(",", " "),
    "other headings": CLEAN.replace("path,label", "Bild,Tierart"),
    "ids": CLEAN.replace("path,label", "id,breed").replace("images/é/", "").replace(".png", ""),
    "ids that lost their zeros": "nr,breed\n0,cat\n1,dog\n2.0,cat\n",
    "an index from pandas": ",name,kind\n0,000.png,cat\n1,001.png,dog\n2,002.png,cat\n",
    "one-hot": "filename, cat, dog, Unlabeled\n000.png, 1, 0, 0\n001.png, 0, 1, 0\n002.png,1,0,0",
    "lists": CLEAN.replace("cat", "['cat']").replace("dog", '"{""choices"": [""dog""]}"'),
    "Label Studio": "annotator,choice,id,image\n"
    "1,cat,1,/data/upload/1/8f3a2c1d-000.png\n"
    "2,dog,2,/data/local-files/?d=images/%C3%A9/001.png\n"
    "1,cat,3,https://host/bucket/images/é/002.png?key=1\n",
    "a note of two lines": CLEAN.replace("label", "label,note").replace("dog", 'dog,"a\nb, c"'),
    "a repeated header": CLEAN + "path,label\n",
    "a repeated row": CLEAN + CLEAN.splitlines()[1],
}


def load(text, tmp_path):
    write_images(tmp_path / "images" / "é", 4)
    (tmp_path / "labels.csv").write_bytes(text.encode())
    return decoded(tmp_path / "labels.csv")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(form, tmp_path):
    data = load(FORMS[form], tmp_path)
    assert (data.class_names, data.skipped) == (["cat", "dog"], [])
    assert data.splits["train"].labels.tolist() == [0, 1, 0]
    assert list(data.splits["train"].names) == [f"images/é/00{i}.png" for i in range(3)]


def test_a_missing_file_is_named_and_never_taken_for_its_namesake(tmp_path):
    data = load(CLEAN + "other/003.png,dog\n", tmp_path)
    assert [each["path"] for each in data.skipped] == [f"{tmp_path}/other/003.png"]
    assert data.splits["train"].labels.tolist() == [0, 1, 0]


def test_several_labels_and_splits(tmp_path):
    rows = [
        "000.png,cat|dog,",
        "001.png,dog,train",
        "001.png,owl,",
        "002.png,,",
        "003.png,cat;owl,Test",
    ]
    data = load("\n".join(["path,labels,split", *rows]), tmp_path)
    assert data.single_labels == ["cat", "dog", "owl"]
    targets = [data.targets(each.labeled(), data.single_labels) for each in data.splits.values()]
    assert [each.astype(int).tolist() for each in targets] == [[[1, 1, 0], [0, 1, 1]], [[1, 0, 1]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nx,cat\n", "No column .* names an image"),
        ("path,label\n", "no training image"),
        ("path,label\n000.png,cat\n", "could be images/é/000.png or more/000.png"),
        ("path,label\n001.png,-1\n002.png,0\n003.png,1\n", "labels.csv:missing=-1"),
        ("id,sex,grade\n001,f,1\n002,f,2\n003,m,2\n", "'sex', 'grade'.*labels.csv:grade"),
        ("a,b,kind\n001.png,002.png,x\n002.png,003.png,y\n", "the images could be .*'a', 'b'"),
        ("path,label,a,b\n001.png,x,train,test\n", "the splits could be"),
        ('path,label,note\n001.png,x,"blurry\n002.png,y,\n', "line 2 opens a quote"),
        ('path,label,note\n001.png,x,\n002.png,x,"a\n003.png,y,5"\n', "line 3 opens a quote"),
        ("path,label\n003.png,cat\né/003.png,dog\n", "both lead to"),
        ("path,label,split\n003.png,cat,spare\n", "the split 'spare'"),
        ("path,label,split\n003.png,cat,train\n003.png,cat,test\n", "in two splits"),
    ],
)
def test_what_is_unclear_is_refused(text, message, tmp_path):
    write_images(tmp_path / "more", 1)
    with pytest.raises(UsageError, match=message):
        load(text, tmp_path)


def listed(name):
    """Returns each split's labels by the number of the image."""
    return {
        split: {
            int(name[-7:-4]): "|".join(sorted(sources.labels_in(labels)))
            for name, labels in zip(each.names, each.class_names, strict=True)
        }
        for split, each in sources.open_source(str(name)).splits.items()
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("tables") / "images", 12, 2).parent


def with_cells(folder, cells, options=""):
    with (folder / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((f"{i:03}.png", cell) for i, cell in enumerate(cells))]
        )
    return list(listed(f"{folder}/cells.csv{options}")["train"].values())


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("cat/dog/NA/-1/n.a/#N&A/nan/NULL", "cat/dog///n.a/#N&A//"),
        ("0/1/2/-1/-1.0/1.000e+00/#REF!", "0/1/2///1/"),
        ("-1/1/1.0/+1", "-1/1/1/1"),
        ("-2/-1/0/1", "-2/-1/0/1"),
        ("EU/AS/NA", "EU/AS/NA"),
        ("scratch/none/None/none", "scratch/none/none/none"),
        ("1.1/1.10/01/1", "1.1/1.10/1/1"),
        ("cat/Cat/cat /hot  dog/hot dog/hot dog", "cat/cat/cat/hot dog/hot dog/hot dog"),
        ("a/A/b/B/c/C/d/D/e/E", "a/A/b/B/c/C/d/D/e/E"),
        ("y/Y/y/n", "y/y/y/n"),
        ("haze/road/haze road/road haze", "haze/road/haze|road/haze|road"),
        ("cat/dog/cat, dog", "cat/dog/cat|dog"),
        ("dog/hot dog/tench, Tinca tinca", "dog/hot dog/tench, Tinca tinca"),
        ("[1, 2]/[]/['a' 'b']/(big)/[x, y]", "1|2//a|b/(big)/x|y"),
        ("'=1+1/'-1/'tis", "=1+1/-1/'tis"),
    ],
)
def test_cells_become_labels(cells, labels, folder):
    assert with_cells(folder, cells.split("/")) == labels.split("/")


def test_what_is_unclear_is_settled_after_the_files_name(folder):
    assert with_cells(folder, ["-1", "0", "1"], ":missing=-1") == ["", "0", "1"]
    assert with_cells(folder, ["-1", "NA", "1"], ":missing=") == ["-1", "NA", "1"]
    (folder / "t.csv").write_text("a,b,label,grade\n001.png,002.png,x,1\n002.png,003.png,y,2\n")
    assert listed(f"{folder}/t.csv:b,grade") == {"train": {2: "1", 3: "2"}}
    with pytest.raises(UsageError, match="no column 'age'"):
        listed(f"{folder}/t.csv:b,age")


@pytest.mark.parametrize(
    ("heading", "trained", "held"),
    [
        ("subset", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("wherever", "train_set", "testing"),
        ("is_test", "False", "True"),
        ("is_training_image", "1", "0"),
    ],
)
def test_a_column_of_splits_is_known_by_what_it_holds(heading, trained, held, folder):
    rows = (f"{i:03}.png,{'ab'[i % 2]},{held if i > 2 else trained}" for i in range(5))
    (folder / "t.csv").write_text("\n".join([f"name,kind,{heading}", *rows]))
    assert listed(folder / "t.csv") == {"train": {0: "a", 1: "b", 2: "a"}, "test": {3: "b", 4: "a"}}


def test_folders_give_the_splits_unless_they_are_classes(tmp_path):
    for name in ("train", "test"):
        write_images(tmp_path / name, 2, 2)
    for name, rows, expected in [
        ("t.csv", "train/000.png,a\ntest/001.png,b", {"train": {0: "a"}, "test": {1: "b"}}),
        ("t.csv", "train/000.png,train\ntest/001.png,test", {"train": {0: "train", 1: "test"}}),
        ("t.csv", "test/000.png,a\ntest/001.png,b", {"train": {0: "a", 1: "b"}}),
    ]:
        (tmp_path / name).write_text(f"path,label\n{rows}")
        assert listed(tmp_path / name) == expected
    for name, home in (("trainLabels.csv", "train"), ("test_labels.csv", "test")):
        (tmp_path / name).write_text("id,label\n000,a\n001,b")
        assert sources.open_source(str(tmp_path / name)).splits["train"].names[0].startswith(home)


def test_a_row_without_a_path_is_listed_by_its_line(tmp_path):
    data = load(CLEAN.replace("images/é/001.png", "") + "003.png,dog", tmp_path)
    assert [each["path"] for each in data.skipped] == [f"{tmp_path}/labels.csv, line 3"]
    assert data.splits["train"].labels.tolist() == [0, 0, 1]


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252", "xlsx"]),
    st.sampled_from(",;\t"),
    st.permutations(range(4)),
    st.sampled_from([("path", "label", "split", "note"), ("Foto", "Sorte", "Teil", "Notiz")]),
    st.permutations(["café", "thé", "eau, plate"] * 4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_survives_any_encoding_separator_and_column_order(
    folder, encoding, separator, order, header, labels, newline, quoting
):
    splits = ["train"] * 9 + ["test"] * 3
    rows = [(f"images/{i:03}.png", labels[i], splits[i], f'a; "b", {i}') for i in range(12)]
    rows = [[row[i] for i in order] for row in (header, *rows)]
    if encoding == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["About this study"])
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        book.save(path := folder / "any.xlsx")
    else:
        options = {"delimiter": separator, "lineterminator": newline, "quoting": quoting}
        csv.writer(text := io.StringIO(), **options).writerows(rows)
        (path := folder / "any.txt").write_bytes(text.getvalue().encode(encoding))
    expected = dict(enumerate(labels))
    assert listed(path) == {"test": {i: expected.pop(i) for i in (9, 10, 11)}, "train": expected}

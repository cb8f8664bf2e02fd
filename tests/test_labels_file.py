"""Labels from a CSV file, as spreadsheets save it."""

import pytest
from helpers import decoded, write_images

from tf_ssl.errors import UsageError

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
        ("000.png,cat\n", "needs a header row"),
        ("path,label\n", "no training image"),
        ("path,label\n,cat\n", "no path"),
        ("path,label\n000.png,cat\n", "could be images/é/000.png or more/000.png"),
        ("path,label\n003.png,cat\né/003.png,dog\n", "both lead to"),
        ("path,label,split\n003.png,cat,spare\n", "the split 'spare'"),
        ("path,label,split\n003.png,cat,train\n003.png,cat,test\n", "in two splits"),
    ],
)
def test_what_is_unclear_is_refused(text, message, tmp_path):
    write_images(tmp_path / "more", 1)
    with pytest.raises(UsageError, match=message):
        load(text, tmp_path)

import json

import pytest

from shardtrain.core.io.files import MAX_JSON_DEPTH, drafted, open_to_append, read_json


def test_a_draft_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyError), drafted(tmp_path / "folder") as draft:
        draft.mkdir()
        (draft / "half").touch()
        raise KeyError
    assert not list(tmp_path.iterdir())
    with drafted(tmp_path / "folder") as draft:
        draft.mkdir()
        (draft / "whole").touch()
        assert not (tmp_path / "folder").exists()
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["folder", "folder/whole"]


def test_no_write_follows_a_link(tmp_path):
    (outside := tmp_path / "outside").write_text("kept")
    for name in ".summary.json.partial", "summary.json", "log":
        (tmp_path / name).symlink_to(outside)
    with drafted(tmp_path / "summary.json") as draft:
        draft.write_text("new")
    with pytest.raises(OSError, match="symbolic links"):
        open_to_append(tmp_path / "log")
    assert (outside.read_text(), (tmp_path / "summary.json").read_text()) == ("kept", "new")


def test_json_is_read_up_to_the_stated_depth(tmp_path):
    file = tmp_path / "config.json"
    for depth in MAX_JSON_DEPTH, MAX_JSON_DEPTH + 1, 500, 100_000:
        file.write_text(text := '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
        if depth == MAX_JSON_DEPTH:
            assert read_json(file) == json.loads(text)
        else:
            with pytest.raises(ValueError, match="nested more than 64 deep"):
                read_json(file)

import pytest

from tilebank.walk import walk


@pytest.fixture
def tree(tmp_path):
    for name in "a/x.svs", "a/._x.svs", "b/deep/y.svs", ".hidden/z.svs":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/deep/loop").symlink_to(tmp_path)
    (tmp_path / "c").symlink_to(tmp_path / "a")
    return tmp_path


def names(top, **options):
    return [str((each.path / file.name).relative_to(top)) for each in walk(top, **options) for file in each.files]


def test_links_are_followed_but_no_loop(tree):
    assert names(tree) == ["a/x.svs", "b/deep/y.svs"]
    assert names(tree, once=False) == ["a/x.svs", "b/deep/y.svs", "c/x.svs"]

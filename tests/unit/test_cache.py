import pytest

from torchkiln.errors import RefusedError
from torchkiln.fetch.cache import Cache


def test_a_folder_is_made_once_and_a_half_made_one_again(tmp_path):
    cache, calls = Cache(tmp_path), []

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.once("tool", [1], interrupted)
    folder = cache.once("tool", [1], calls.append)
    assert cache.once("tool", [1], calls.append) == folder
    assert calls == [folder]
    assert not (folder / "half").exists()
    assert cache.once("tool", [2], calls.append) != folder


def test_a_moved_cache_makes_its_tools_again(tmp_path):
    calls = []
    Cache(tmp_path / "old").once("tool", [], calls.append)
    Cache((tmp_path / "old").rename(tmp_path / "new")).once("tool", [], calls.append)
    assert [folder.parents[1].name for folder in calls] == ["old", "new"]


@pytest.mark.parametrize("name", ["my cache", "café", "a$b", "a:b"])
def test_a_path_that_builds_cannot_work_under_is_refused(tmp_path, name):
    with pytest.raises(RefusedError, match="--cache-dir"):
        Cache(tmp_path / name)
    assert not (tmp_path / name).exists()

import pytest

from millrace_services.blobs import Blobs


@pytest.fixture(params=["", "memory://"])
def blobs(request, tmp_path):
    return Blobs(f"{request.param}{tmp_path}")


async def test_files_are_written_read_in_part_listed_and_deleted(blobs, tmp_path):
    (tmp_path / "source").write_bytes(b"from a file")
    await blobs.put("a/b/one", b"0123456789")
    await blobs.put("a/two", tmp_path / "source")
    assert [await blobs.get("a/b/one", 2, 5), await blobs.get("a/two")] == [b"234", b"from a file"]
    assert await blobs.names("a") == ["b", "two"]
    for _ in range(2):
        await blobs.delete("a/b")
    assert [await blobs.names("a"), await blobs.names("nowhere")] == [["two"], []]
    with pytest.raises(FileNotFoundError):
        await blobs.get("a/b/one")


async def test_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        await Blobs(str(tmp_path)).put("a/one", tmp_path / "missing")
    assert list((tmp_path / "a").iterdir()) == []


async def test_key_cannot_leave_the_store(blobs):
    with pytest.raises(ValueError, match="not a blob key"):
        await blobs.get("a/../../b")

"""The cache of compiled kernels, and the threads that they run on."""

import subprocess
import sys

import pytest
import torch

from lorafleet_shard import KERNEL_CACHE_VARIABLE
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels.cpu import library, target
from lorafleet_shard.kernels.cpu.matmul import linear_method
from tests.support.server import environment

SMALLEST = ("matmul.gather", "float32")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Starts with an empty cache, and lists what is compiled."""
    names = []
    compile_ = library._compile

    def note_and_compile(*kernel):
        names.append(kernel)
        return compile_(*kernel)

    monkeypatch.setenv(KERNEL_CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(library, "_compile", note_and_compile)
    return names


def test_a_kernel_compiles_once_and_again_only_if_its_file_is_damaged(tmp_path, compiles):
    first = library._fetch(*SMALLEST)
    assert library._fetch(*SMALLEST) == first
    assert len(compiles) == 1
    [path] = tmp_path.glob("*/*")
    whole = path.read_bytes()
    one_bit_flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for count, damaged in enumerate([b"", whole[:-1], one_bit_flipped], start=2):
        path.write_bytes(damaged)
        assert library._fetch(*SMALLEST).arguments == first.arguments
        library._fetch(*SMALLEST)
        assert len(compiles) == count


def test_kernels_of_other_sources_are_never_loaded(tmp_path, compiles, monkeypatch):
    library._fetch(*SMALLEST)
    read = library.Path.read_bytes

    def read_with_one_source_edited(path):
        return read(path) + b"#" if path.name == "vectors.py" else read(path)

    monkeypatch.setattr(library, "_fingerprint", library._fingerprint.__wrapped__)
    monkeypatch.setattr(library.Path, "read_bytes", read_with_one_source_edited)
    library._fetch(*SMALLEST)
    assert len(compiles) == len(list(tmp_path.iterdir())) == 2


def test_a_cache_that_cannot_be_written_is_named_and_done_without(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv(KERNEL_CACHE_VARIABLE, str(tmp_path / "file"))
    assert library._fetch(*SMALLEST).object_file
    assert f"Cannot keep a compiled kernel in {tmp_path}/file (Not a directory)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["avx1024", *(t.name for t in target.TARGETS if t not in target.runnable())])
def test_a_target_that_cannot_run_here_is_refused_by_name(name, monkeypatch):
    monkeypatch.setenv(target.VARIABLE, name)
    with pytest.raises(
        ModelError, match=f"'{name}', but this processor can run only these: .*{target.runnable()[-1].name}"
    ):
        target.current.__wrapped__()


@pytest.mark.slow
def test_cached_kernels_need_no_numba_and_no_threads_beside_pytorchs():
    linear_method(torch.ones(64, 64), None)
    script = """if True:
        import sys, psutil, torch
        from lorafleet_shard.kernels.cpu.matmul import linear_method
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        before = {thread.id for thread in psutil.Process().threads()}
        assert linear_method(torch.ones(64, 64), None)(torch.ones(5, 64)).eq(64).all()
        assert {thread.id for thread in psutil.Process().threads()} == before
        assert "numba" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)

"""A GPU or a machine that cannot run the kernels is refused as the device is chosen, before any weight is read."""

import shutil
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.platform.device import Device

pytestmark = pytest.mark.interpreter  # where there is a GPU, Triton's driver starts


@pytest.fixture
def open_gpu(tiny, monkeypatch):
    """Only PyTorch's answers about the card are made up."""

    def open_gpu(name="NVIDIA L4", major=8, minor=9, **more):
        card = SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=58, **more)
        answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_properties": card}
        for function, answer in (answers | {"mem_get_info": (1, 1), "memory_reserved": 0}).items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        return Device("auto", "float16", load_model_config(tiny.folder))

    return open_gpu


@pytest.fixture
def compiled(monkeypatch):
    """Triton's driver cannot start here, with no GPU, so the machine's tools are looked at."""
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.delenv("CC", raising=False)


@pytest.mark.parametrize(("name", "major", "minor"), [("Tesla T4", 7, 5), ("Tesla V100", 7, 0)])
def test_a_card_below_sm_80_is_refused_by_name(open_gpu, name, major, minor):
    with pytest.raises(ModelError, match=rf"\({name}\) is sm_{major}{minor}, and the kernels need sm_80"):
        open_gpu(name, major, minor)


def test_newer_cards_and_amds_get_the_compilers_name(open_gpu, monkeypatch):
    assert open_gpu(major=8, minor=0).architecture == "sm_80"
    assert open_gpu(major=12, minor=0).architecture == "sm_120"
    assert open_gpu().multiprocessors == 58
    monkeypatch.setattr(torch.version, "hip", "7")
    assert open_gpu(gcnArchName="gfx942:sramecc+:xnack-").architecture == "gfx942"


def test_a_missing_c_compiler_is_named(open_gpu, compiled, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ModelError, match="needs a C compiler, and neither gcc nor clang"):
        open_gpu()
    monkeypatch.setenv("CC", "gcc-99")
    with pytest.raises(ModelError, match="needs a C compiler, and CC names gcc-99"):
        open_gpu()


@pytest.mark.skipif(not shutil.which("gcc"), reason="no C compiler")
def test_missing_python_headers_are_named_and_present_ones_are_not_blamed(open_gpu, compiled, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ModelError, match=r"needs Python's C headers.*apt install python3\.\d+-dev"):
        open_gpu()
    (tmp_path / "Python.h").touch()
    with pytest.raises(ModelError, match="Triton cannot use this GPU"):
        open_gpu()

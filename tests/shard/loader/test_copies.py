"""While an adapter's files are being copied, the loader never packs a mixture of two versions."""

import shutil

import pytest
from tenacity import stop_after_attempt

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import StillWrittenError
from lorafleet_shard.loader.service import Loader
from lorafleet_shard.loader.sources import CONFIG, copies, folders
from tests.support.server import wait_for

WEIGHTS = "adapter_model.safetensors"
TEMPORARY = [
    ".{}.Ab3xY9",
    ".~tmp~/{}",
    ".rsync-partial/{}",
    "{}.partial",
    "{}.5f0c1a2b.partial",
    "{}.7aBc09Ef",
    "{}_.gstmp",
    "{}.tmp",
    ".{}.4711",
    ".syncthing.{}.tmp",
    ".tmpQ7zK1a",
    ".cache/huggingface/download/x=.e3b0c4.incomplete",
    ".optimizer.pt.Ab3xY9",
]


class Update:
    """The adapter `live`, at its old version, and a new version with another alpha and other weights."""

    def __init__(self, tiny, root):
        self.live = shutil.copytree(tiny.adapters / "a", root / "live")
        self.new = shutil.copytree(tiny.adapters / "a", root / "new")
        config = (self.new / CONFIG).read_text()
        (self.new / CONFIG).write_text(config.replace('"lora_alpha": ', '"lora_alpha": 1'))
        weights = (self.new / WEIGHTS).read_bytes()
        (self.new / WEIGHTS).write_bytes(weights[:-4] + bytes(4))
        paths = {"model_dir": str(tiny.folder), "adapter_dirs": [str(root)], "cache_dir": str(root / ".cache")}
        self.loader = Loader(pb.Launch(**paths, dtype="float32", shards=1, neighbours=[0]))
        self.old = self.first_load("live")
        self.new_digest = self.first_load("new").digest

    def first_load(self, name, prepare=Loader.prepare):
        return prepare(self.loader, pb.PrepareRequest(name=name, max_pages=1000))

    def served(self):
        """The digest that a server with the old version answers with."""
        known = {"stamp": self.old.stamp, "digest": self.old.digest, "sources": self.old.sources}
        return self.loader.prepare(pb.PrepareRequest(name="live", max_pages=1000, **known)).digest or self.old.digest

    def start_copy(self, file, temporary):
        path = self.live / temporary.format(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.new / file, path)


@pytest.fixture
def update(tiny, tmp_path, monkeypatch):
    """Files count as settled at once, as they would after a second of a slow copy."""
    monkeypatch.setattr(folders, "SETTLE_SECONDS", 0)
    return Update(tiny, tmp_path)


def assert_first_load_waits(update):
    with pytest.raises(StillWrittenError, match="still being written"):
        update.first_load("live", Loader.prepare.retry_with(stop=stop_after_attempt(1)))


@pytest.mark.parametrize(("first", "second"), [(CONFIG, WEIGHTS), (WEIGHTS, CONFIG)])
@pytest.mark.parametrize("temporary", TEMPORARY)
def test_the_old_version_is_served_until_the_copy_is_over(update, temporary, first, second):
    shutil.copy(update.new / first, update.live)
    path = update.start_copy(second, temporary)
    assert update.served() == update.old.digest
    assert_first_load_waits(update)
    path.rename(update.live / second)
    assert update.served() == update.new_digest


def test_a_first_load_waits_for_the_copy_and_gets_the_new_version(update):
    shutil.copy(update.new / CONFIG, update.live)
    path = update.start_copy(WEIGHTS, TEMPORARY[0])
    prepare = Loader.prepare.retry_with(sleep=lambda _: path.rename(update.live / WEIGHTS))
    assert update.first_load("live", prepare).digest == update.new_digest


@pytest.mark.parametrize("arrived", [None, 0, 1000])
def test_a_first_load_waits_for_weights_that_are_being_written_in_place(update, monkeypatch, arrived):
    monkeypatch.setattr(folders, "SETTLE_SECONDS", 1000)
    (update.live / WEIGHTS).unlink()
    if arrived is not None:
        (update.live / WEIGHTS).write_bytes((update.new / WEIGHTS).read_bytes()[:arrived])
    assert_first_load_waits(update)


def test_a_first_load_waits_for_whole_files_that_are_being_written_over(update, monkeypatch):
    """scp keeps a file's length while it writes over it."""
    before = max(path.stat().st_ctime for path in (update.live, *update.live.iterdir()))
    monkeypatch.setattr(folders, "_is_fresh", lambda changed_at: changed_at > before)
    for file in (CONFIG, WEIGHTS):
        wait_for(lambda file=file: shutil.copyfile(update.new / file, update.live / file).stat().st_ctime > before)
        assert_first_load_waits(update)


def test_a_leftover_does_not_hold_up_a_later_copy(update):
    left_at = update.start_copy(WEIGHTS, TEMPORARY[0]).stat().st_ctime
    shutil.copy(update.new / CONFIG, update.live)
    wait_for(lambda: shutil.copyfile(update.new / WEIGHTS, update.live / WEIGHTS).stat().st_ctime > left_at)
    assert update.served() == update.new_digest


def test_a_temporary_file_that_has_stopped_changing_is_ignored_in_the_end(update, monkeypatch):
    shutil.copytree(update.new, update.live, dirs_exist_ok=True)
    update.start_copy(WEIGHTS, TEMPORARY[0])
    assert update.served() == update.old.digest
    monkeypatch.setattr(copies, "ABANDONED_SECONDS", 0)
    assert update.served() == update.new_digest


def test_a_trainers_other_files_hold_up_nothing(update):
    shutil.copytree(update.new, update.live, dirs_exist_ok=True)
    for name in ("log.20260101", ".train.status", "train.tmp", "{}.bak", ".{}.swp", "._{}", "checkpoint-5/{}"):
        update.start_copy(CONFIG, name)
    assert update.served() == update.new_digest

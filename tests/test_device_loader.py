import collections
import dataclasses
import itertools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from toy import Toy

import torch_sciload as sl

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    name: str


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def reading():
    return any(thread.name == "sciload-prefetch" for thread in threading.enumerate())


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.mark.parametrize(("prefetch", "workers"), [(0, 0), (1, 0), (3, 0), (2, 2)])
def test_kept_batches_are_the_loaders_on_the_device(device, prefetch, workers):
    dataset = Toy(50, side=128, ragged=True)  # large enough for its memory to be reused
    loader = DataLoader(dataset, 4, num_workers=workers, collate_fn=sl.Collate(ragged=["flux"]))
    batches = list(sl.DeviceLoader(loader, device, prefetch=prefetch))
    for ours, theirs in zip(batches, loader, strict=True):
        assert ours["image"].device.type == ours["flux"].device.type == device.type
        assert torch.equal(ours["image"].cpu(), theirs["image"])
        assert torch.equal(ours["flux"].pad().cpu(), theirs["flux"].pad())


def check_containers(target):
    one = torch.ones(2, dtype=torch.uint16)
    batch = collections.OrderedDict(
        pair=Pair(one, [one, "text", 3, None]),
        record=Record(one, "name"),
        mask=tv_tensors.Mask(torch.ones(2, 2)),
        ragged=(sl.RaggedBatch([one, one[:1]]),),
    )
    (out,) = sl.DeviceLoader([batch], target)
    kinds = [collections.OrderedDict, Pair, Record, tv_tensors.Mask, tuple]
    assert [type(value) for value in (out, *out.values())] == kinds
    moved = out["pair"].x, out["pair"].y[0], out["record"].value, out["ragged"][0]
    assert {(value.device.type, value.dtype) for value in moved} == {(target.type, torch.uint16)}
    assert out["pair"].y[1:] == ["text", 3, None]
    assert batch["pair"].x is batch["record"].value is one


def test_containers_keep_their_types(device):
    check_containers(device)
    check_containers(torch.device("meta"))


def test_a_module_is_moved_and_runs_in_the_loops_own_mode():
    loader = sl.DeviceLoader([torch.ones(2, 3)] * 4, "meta", transform=torch.nn.Linear(3, 1))
    with torch.no_grad():
        assert [(out.is_meta, out.requires_grad) for out in loader] == [(True, False)] * 4


def test_it_stands_in_for_its_loader():
    loader = DataLoader(Toy(10), 4)
    wrapped = sl.DeviceLoader(loader)
    assert (len(wrapped), wrapped.batch_size) == (3, 4)
    assert (wrapped.dataset, wrapped.sampler) == (loader.dataset, loader.sampler)
    assert wrapped.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert ids(pickle.loads(pickle.dumps(wrapped))) == ids(wrapped) == ids(loader)
    with pytest.raises(AttributeError, match="StatefulDataLoader"):
        wrapped.state_dict()


def test_a_seed_gives_the_order_and_the_draws_of_the_bare_loader():
    def run(batches):
        torch.manual_seed(0)
        return [(b["id"].tolist(), torch.rand(1).item()) for _ in range(2) for b in batches]

    loader = DataLoader(Toy(40), 4, shuffle=True)
    assert run(sl.DeviceLoader(loader, "cpu")) == run(loader)


def test_it_reads_just_as_far_ahead_as_asked():
    dataset = Toy(40)
    batches = iter(sl.DeviceLoader(DataLoader(dataset, 2), "cpu", prefetch=3))
    next(batches)
    assert soon(lambda: len(dataset.batches) == 4)
    batches.close()
    assert len(dataset.batches) == 4


@pytest.mark.parametrize("bad", [0, 5])
def test_the_loaders_error_comes_in_its_turn(device, bad):
    seen = []
    with pytest.raises(sl.DataError, match=f"sample {bad} is bad"):
        for batch in sl.DeviceLoader(DataLoader(Toy(9, bad=[bad])), device):
            seen += batch["id"].tolist()
    assert seen == list(range(bad))
    assert not reading()


@pytest.mark.parametrize("persistent", [False, True])
def test_break_leaves_nothing_running_and_the_next_epoch_whole(persistent):
    before = set(multiprocessing.active_children())
    loader = DataLoader(Toy(40), 2, num_workers=2, persistent_workers=persistent)
    wrapped = sl.DeviceLoader(loader, "cpu")
    for _ in wrapped:
        break
    assert soon(lambda: not reading())
    assert len(set(multiprocessing.active_children()) - before) == 2 * persistent
    assert ids(wrapped) == ids(DataLoader(Toy(40), 2))


def test_passes_are_independent_unless_the_loader_has_one_iterator():
    wrapped = sl.DeviceLoader(DataLoader(Toy(8)), "cpu")
    assert [a["id"] == b["id"] for a, b in zip(wrapped, wrapped)] == [True] * 8
    wrapped = sl.DeviceLoader(DataLoader(Toy(8), num_workers=1, persistent_workers=True), "cpu")
    old = iter(wrapped)
    next(old)
    assert ids(wrapped) == [[k] for k in range(8)]
    with pytest.raises(sl.UsageError, match="newer pass"):
        next(old)


def test_ctrl_c_does_not_wait_for_a_loader_that_hangs():
    release = threading.Event()

    def hanging():
        yield 0
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait()
        yield 1

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        list(sl.DeviceLoader(hanging(), "cpu"))
    signal.signal(signal.SIGINT, previous)
    release.set()
    assert soon(lambda: not reading())


def test_a_program_may_end_in_the_middle_of_a_pass():
    program = (
        "import torch, torch_sciload as sl\n"
        "work = (torch.rand(500, 500).sort().values for _ in range(99))\n"
        "batches = iter(sl.DeviceLoader(work, prefetch=50))\n"
        "next(batches)\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def resumable(kind, workers):
    dataset = Toy(40, group=4)
    if "sampler" in kind:
        options = {"batch_sampler": sl.NeighborBatchSampler(dataset, 4)}
    else:
        options = {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(0)}
    make = DataLoader
    if "stateful" in kind:
        make = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return sl.DeviceLoader(make(dataset, num_workers=workers, **options), "cpu", prefetch=4)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["stateful", "sampler", "stateful sampler"])
def test_resuming_continues_after_the_last_batch_yielded(kind, workers):
    loader, epoch, states = resumable(kind, workers), [], []
    for batch in loader:
        time.sleep(0.01)  # so that the thread gets ahead
        epoch += ids([batch])
        states.append(loader.state_dict())
    for done in 1, 8, 10:
        resumed = resumable(kind, workers)
        resumed.load_state_dict(pickle.loads(pickle.dumps(states[done - 1])))
        assert ids(resumed) == epoch[done:]

    resumed.load_state_dict(states[1])
    assert ids(itertools.islice(resumed, 3)) == epoch[2:5]
    resumed.load_state_dict(resumed.state_dict())  # after a break, and a second time
    assert ids(resumed) == epoch[5:]

    resumed.load_state_dict(loader.state_dict())  # between epochs
    following = ids(resumed)
    assert sorted(itertools.chain(*following)) == list(range(40))
    assert "sampler" not in kind or following == ids(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefetch": -1}, "prefetch is -1"),
        ({"device": "gpu"}, "'gpu'"),
        ({"transform": []}, "Seq"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sl.UsageError, match=message):
        sl.DeviceLoader([], **options)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_cuda_calls_come_in_a_safe_order(monkeypatch, prefetch):
    """With stand-ins for CUDA, which have its signatures. Tensors go to the meta device."""
    calls, move = [], torch.Tensor.to
    for name in "Stream", "Event", "stream", "current_stream", "set_device", "set_stream":
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    side = torch.cuda.stream.return_value
    side.__enter__.side_effect = lambda: calls.append("side")
    torch.cuda.Event.return_value.synchronize.side_effect = lambda: calls.append("wait")

    def pin(tensor):  # as torch does it, keeping the strides
        calls.append("pin")
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def to(tensor, device, non_blocking=False):
        calls.extend(["copy"] * non_blocking * bool(tensor.numel()))
        return move(tensor, "meta")

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    batch, recorded = [torch.ones(1).expand(3), sl.RaggedBatch([torch.ones(2), torch.ones(1)])], []
    loader = sl.DeviceLoader([batch] * 3, "cpu", prefetch=prefetch)
    loader.device = torch.device("cuda", 1)
    assert [(a.is_meta, b[1].is_meta) for a, b in loader] == [(True, True)] * 3
    assert calls == ["side", "pin", "copy", "pin", "copy", "wait"] * 3
    assert recorded == [torch.cuda.current_stream.return_value] * 6
    torch.cuda.Event.return_value.record.assert_called_with(torch.cuda.Stream.return_value)


@needs_cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_batch_is_not_overwritten_while_the_gpu_is_behind(own_stream):
    loader, results = sl.DeviceLoader(DataLoader(Toy(256, side=256), 8), "cuda"), []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            results.append(batch["image"].mean((1, 2, 3)))
        assert torch.cat(results).tolist() == list(range(256))


@needs_cuda
def test_a_loader_may_reuse_one_pinned_buffer():
    buffer = torch.empty(1 << 22, pin_memory=True)
    batches = list(sl.DeviceLoader((buffer.fill_(k) for k in range(20)), "cuda"))
    assert [batch.unique().tolist() for batch in batches] == [[k] for k in range(20)]

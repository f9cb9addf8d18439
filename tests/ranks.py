"""What each of two ranks does under torchrun, for test_distributed.py to judge."""

import gc
import itertools
import os
import pickle
import threading
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from servers import examples
from torch.utils.data import DataLoader, DistributedSampler

import torch_sciload as sl
from torch_sciload.core.threads import default_threads

COLLATE = sl.Collate(ragged=["flux"])


def rows():
    """40 compressed rows in 4 files. Row ``i`` has "id" ``i`` and an "image" full of ``i``."""
    return sl.Hdf5Dataset("rows", {"image": "image", "id": "id", "flux": "flux"})


def ids(batch):
    """The ids of a batch, once its dense and its ragged output are seen to match them."""
    found = batch["id"].tolist()
    assert batch["image"].amax((1, 2, 3)).tolist() == found
    assert [flux.tolist() for flux in batch["flux"]] == [[i] * (1 + i % 3) for i in found]
    return found


def neighbours(dataset, **options):
    sampler = sl.NeighborBatchSampler(dataset, 4, **options)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=COLLATE)


def example(name):
    """The parameters that a program in the docs trains, in the group that is open already."""
    names = {"__name__": "example"}
    with mock.patch.multiple(
        dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
    ):
        exec(examples("distributed.md")[name], names)
    model = names["trainer"].model if "trainer" in names else names["model"]
    return torch.cat([weights.detach().flatten() for weights in model.parameters()]).tolist()


def refusal(action):
    try:
        action()
    except sl.UsageError as error:
        return str(error)
    return "nothing was raised"


def plain():
    dataset, seen = rows(), {"ids": [], "erased": [], "threads": default_threads()}
    sampler = DistributedSampler(dataset)
    for workers, seed in itertools.product([0, 1], [None, 0]):
        torch.manual_seed(0)
        erase = sl.transforms.RandomErase(["image"], p=1, mask_key="erased", seed=seed)
        dataset.transform = erase if workers else None
        loader = DataLoader(dataset, 4, sampler=sampler, collate_fn=COLLATE, num_workers=workers)
        sampler.set_epoch(len(seen["ids"]))
        batches = list(sl.DeviceLoader(loader, "cpu", transform=None if workers else erase))
        seen["ids"].append([i for batch in batches for i in batch["id"].tolist()])
        seen["erased"].append(batches[0]["erased"].tolist())
    return seen | {"weights": example("ddp.py")}


def sampler():
    batches = sl.DeviceLoader(EARLY, "cpu")
    epochs = [list(map(ids, batches)) for _ in range(2)]
    batches = sl.DeviceLoader(neighbours(rows()), "cpu")
    before = list(map(ids, itertools.islice(batches, 2)))
    state = [batches.state_dict()]
    dist.broadcast_object_list(state)
    resumed = sl.DeviceLoader(neighbours(rows()), "cpu")
    resumed.load_state_dict(state[0])
    return {"epochs": epochs, "resumed": before + list(map(ids, resumed))}


def lightning():
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(ids(batch))
            return self.weight * (batch["image"].mean() + batch["flux"].pad().mean())

        def on_train_batch_end(self, *_):
            if self.global_step == 7:
                self.trainer.save_checkpoint("middle.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(loader, checkpoint=None, **options):
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **options)
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        return model.seen

    def own(checkpoint=None):
        loader = sl.DeviceLoader(neighbours(rows()), "cpu")
        return fit(loader, checkpoint, use_distributed_sampler=False)

    return {
        "stock": fit(DataLoader(rows(), 4, shuffle=True, collate_fn=COLLATE)),
        "neighbours": own(),
        "resumed": own("middle.ckpt"),
        "twice": refusal(lambda: fit(neighbours(rows()))),
        "weights": example("lightning_example.py"),
    }


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    stock = accelerator.prepare(DataLoader(rows(), 4, shuffle=True, collate_fn=COLLATE))
    uneven = sl.DeviceLoader(accelerator.prepare(DataLoader(rows(), 3, collate_fn=COLLATE)), "cpu")
    near = accelerator.prepare(neighbours(rows(), num_replicas=1))
    return {
        "stock": [ids(batch) for _ in range(2) for batch in stock],
        "neighbours": [ids(batch) for _ in range(2) for batch in near],
        "gathered": [accelerator.gather_for_metrics(batch["id"]).tolist() for batch in uneven],
        "twice": refusal(lambda: list(accelerator.prepare(EARLY))),
        "weights": example("accelerate_example.py"),
    }


if __name__ == "__main__":
    EARLY = neighbours(rows())  # made before the group is
    rank = int(os.environ["RANK"])
    # Through a file, because torch's TCP store listens on every interface.
    dist.init_process_group("gloo", Path("group").resolve().as_uri(), rank=rank, world_size=2)
    results = {}
    for job in [plain, sampler, *(it for it in (lightning, accelerate) if find_spec(it.__name__))]:
        results[job.__name__] = job()
    results["plain"]["left"] = [thread.name for thread in threading.enumerate()]
    Path(f"rank{rank}.pickle").write_bytes(pickle.dumps(results))
    gc.collect()  # DDP models hold the group, whose threads abort a process that exits under them
    dist.barrier()
    dist.destroy_process_group()

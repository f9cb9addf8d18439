import itertools
import pickle

import h5py
import numpy as np
import pytest
import torch
from astropy.io import fits
from torch.utils.data import DataLoader, StackDataset, Subset, random_split
from toy import Toy

import torch_sciload as sl


def flat(batches):
    return [index for batch in batches for index in batch]


def shards(dataset, batch_size, ranks, **options):
    return [
        sl.NeighborBatchSampler(dataset, batch_size, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]


def test_ranks_get_equal_counts_of_batches_and_every_sample_once():
    rng = np.random.default_rng(0)
    for _ in range(400):
        ranks, size = int(rng.integers(1, 5)), int(rng.integers(2, 9))
        total, drop_last = int(rng.integers(ranks, 70)), bool(rng.integers(2))
        dataset = Toy(total, files=int(rng.integers(1, 6)), group=int(rng.integers(1, 9)))
        options = {"mix": rng.integers(1, size + 1), "shuffle": rng.integers(2)}
        samplers = shards(dataset, size, ranks, drop_last=drop_last, **options)
        epochs = [list(sampler) for sampler in samplers]
        assert {len(batches) for batches in epochs} == {len(samplers[0])}
        sizes, seen = {len(batch) for batch in flat(epochs)}, flat(flat(epochs))
        if drop_last:
            assert sizes <= {size}
            assert len(set(seen)) == len(seen) > total - ranks * size
        else:
            assert 1 <= min(sizes) <= max(sizes) <= size
            assert sorted(seen) == list(range(total))


def test_batches_of_one_repeat_a_sample_to_keep_ranks_in_step():
    epochs = [list(sampler) for sampler in shards(Toy(5), 1, 2)]
    assert [len(batches) for batches in epochs] == [3, 3]
    assert set(flat(flat(epochs))) == set(range(5))


@pytest.mark.parametrize("mix", [1, 2, 4])
def test_a_batch_touches_as_many_chunks_as_it_mixes(mix):
    dataset = Toy(512, files=4, group=16)
    sampler = sl.NeighborBatchSampler(dataset, 16, mix=mix)
    for _ in range(3):
        touched = [len({(dataset.file[i], dataset.place[i]) for i in batch}) for batch in sampler]
        assert max(touched) == mix


def test_close_places_stay_together():
    dataset = Toy(1000)
    spans = sorted(np.ptp(dataset.place[batch]) for batch in sl.NeighborBatchSampler(dataset, 10))
    assert spans[-2] == 9  # one batch may wrap round


def test_neighbours_are_found_through_subsets_sums_and_stacks():
    a, b = Toy(64, files=2, group=8), Toy(64, files=2, group=8)
    chunks = np.concatenate([a.file * 10 + a.place, b.file * 10 + b.place + 100])
    order = np.random.default_rng(0).permutation(128)
    for dataset, chunk in [
        (a + b, chunks),
        (Subset(a + b, torch.from_numpy(order)), chunks[order]),
        (StackDataset(x=a, y=b), chunks),
    ]:
        assert {len(set(chunk[batch])) for batch in sl.NeighborBatchSampler(dataset, 8)} == {1}
    part = random_split(a, [40, 24])[0] + b
    assert sorted(flat(sl.NeighborBatchSampler(part, 8))) == list(range(104))


def test_samples_with_no_neighbours_are_fully_shuffled():
    sampler = sl.NeighborBatchSampler(range(1000), 4)
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert not first & second


def test_a_rank_keeps_to_its_own_files_in_every_epoch():
    dataset = Toy(240, files=6, group=4)
    owned = [
        {frozenset(dataset.file[flat(sampler)]) for _ in range(4)}
        for sampler in shards(dataset, 8, 3)
    ]
    assert [len(sets) for sets in owned] == [1, 1, 1]
    assert sorted(file for (files,) in owned for file in files) == list(range(6))


def test_the_order_is_a_function_of_seed_and_epoch():
    dataset = Toy(200, files=3, group=5)
    sampler = sl.NeighborBatchSampler(dataset, 8)
    epochs = [list(sampler) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    sampler.set_epoch(1)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == epochs[1]
    assert list(sl.NeighborBatchSampler(dataset, 8, seed=1)) != epochs[0]


def test_drop_last_drops_other_samples_in_each_epoch():
    sampler = sl.NeighborBatchSampler(Toy(21, group=2), 8, drop_last=True)
    assert len({index for _ in range(10) for index in flat(sampler)}) == 21


@pytest.mark.parametrize("done", [0, 3, 13])
def test_it_resumes_mid_epoch_on_every_rank_from_one_state(done):
    dataset = Toy(200, files=3, group=5)
    first, other = shards(dataset, 8, 2)
    first.set_epoch(4)
    other.set_epoch(4)
    list(itertools.islice(first, done))
    resumed = shards(dataset, 8, 2)[1]
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(4)
    assert list(resumed) == list(other)[done:]
    assert list(resumed) == list(other)


def test_consumed_allows_for_workers_that_draw_ahead():
    dataset = Toy(64, group=4)
    expected = list(sl.NeighborBatchSampler(dataset, 8))
    sampler = sl.NeighborBatchSampler(dataset, 8)
    batches = iter(DataLoader(dataset, batch_sampler=sampler, num_workers=2))
    assert next(batches)["id"].tolist() == expected[0]
    sampler.load_state_dict(sampler.state_dict(consumed=1))
    assert list(sampler) == expected[1:]


def test_an_empty_dataset_has_no_batches():
    assert list(sl.NeighborBatchSampler(Subset(Toy(4), []), 2)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"mix": 5}, "mix is 5.*from 1 to 4"),
        ({"num_replicas": 2}, "rank is None"),
        ({"num_replicas": 2, "rank": 2}, "rank is 2"),
        ({"num_replicas": 9, "rank": 0}, "8 samples among 9 ranks"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sl.UsageError, match=message):
        sl.NeighborBatchSampler(Toy(8), **{"batch_size": 4, **options})


def test_a_state_of_other_settings_is_refused():
    state = sl.NeighborBatchSampler(Toy(8), 4).state_dict()
    with pytest.raises(sl.UsageError, match="batch_size 4, but this sampler has 2"):
        sl.NeighborBatchSampler(Toy(8), 2).load_state_dict(state)


def test_a_batch_of_real_cutouts_or_rows_lies_in_few_tiles_or_chunks(tmp_path):
    rng = np.random.default_rng(0)
    centers = rng.integers(0, 512, (1024, 2))
    fits.CompImageHDU(np.zeros((512, 512), np.int16)).writeto(tmp_path / "a.fits")  # a tile a row
    cutouts = sl.FitsCutoutDataset(tmp_path / "a.fits", 8, centers_yx=centers)
    heights = [np.ptp(centers[batch, 0]) for batch in sl.NeighborBatchSampler(cutouts, 32)]
    assert np.median(heights) < 32
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=rng.random((256, 4)), chunks=(16, 4), compression="gzip")
    sampler = sl.NeighborBatchSampler(sl.Hdf5Dataset(tmp_path / "a.h5", {"x": "x"}), 32)
    assert {len({row // 16 for row in batch}) for batch in sampler} == {2}

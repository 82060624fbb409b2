"""The parts of ``all_gather_object`` may be joined, but not zipped."""

import copy
import heapq
import pickle
from itertools import chain

import numpy as np
import pytest
import torch

from lightning_inputgrad import RankSyncError
from lightning_inputgrad._distributed.uneven_parts import guard_uneven_parts

KINDS = [list, tuple, np.array, torch.tensor]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("values", [[[0, 2], [1]], [[1], [0, 2]], [[], [0]], [[0, 3], [1, 4], [2]]], ids=str)
def test_zip_raises_and_joining_works(kind, values):
    parts = guard_uneven_parts(list(map(kind, values)))
    with pytest.raises(RankSyncError, match="exact_sharding=False"):
        list(zip(*parts, strict=False))
    assert list(chain(*parts)) == [item for part in parts for item in part] == list(chain(*values))
    assert list(heapq.merge(*parts)) == sorted(chain(*values))
    assert len([(a, b) for a in parts[0] for b in parts[1]]) == len(values[0]) * len(values[1])
    for duplicate in (pickle.loads(pickle.dumps(parts)), copy.deepcopy(parts)):
        assert [list(part) for part in duplicate] == values
    assert b"inputgrad" not in pickle.dumps(parts)


def test_fields_are_guarded_and_those_of_one_rank_may_be_zipped():
    parts = guard_uneven_parts([{"rows": ([0, 2], [5, 7]), "name": "a"}, {"rows": ([1], [6]), "name": "bb"}])
    assert [pair for part in parts for pair in zip(*part["rows"], strict=False)] == [(0, 5), (2, 7), (1, 6)]
    with pytest.raises(RankSyncError):
        list(zip(*(part["rows"][1] for part in parts), strict=False))


def test_equal_parts_stay_plain():
    assert list(map(type, guard_uneven_parts([[0], [1]]))) == [list, list]

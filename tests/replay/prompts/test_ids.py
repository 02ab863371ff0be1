import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.prompts.ids import IdPrompts

POOL = np.arange(1000, 20000)
INT64 = st.integers(-(2**63), 2**63 - 1)


def block(prompts, block_id, size=16, namespace="m"):
    return tuple(prompts.traced(namespace, [block_id], 16, size, row=0).tolist())


@settings(derandomize=True, deadline=None)
@given(st.sets(INT64, min_size=2, max_size=20), st.sampled_from([16, 17, 19_000]))
def test_different_ids_give_different_blocks_from_the_pool(ids, pool_size):
    prompts = IdPrompts(POOL[:pool_size])
    made = {block(prompts, block_id) for block_id in ids}
    assert len(made) == len(ids)
    assert set().union(*made) <= set(POOL[:pool_size].tolist())


def test_a_short_block_tells_apart_as_many_ids_as_its_length_can():
    prompts = IdPrompts(POOL[:17])
    for size in (1, 2, 3):
        assert len({block(prompts, block_id, size) for block_id in range(17**size)}) == 17**size


@settings(derandomize=True, deadline=None)
@given(st.lists(INT64, min_size=1, max_size=6), st.integers(1, 16), st.integers(0, 99))
def test_a_prompt_is_its_blocks_in_a_row_wherever_they_stand(ids, last, row):
    prompts, length = IdPrompts(POOL), 16 * (len(ids) - 1) + last
    whole = [token for block_id in ids for token in block(prompts, block_id)]
    assert prompts.traced("m", ids, 16, length, row).tolist() == whole[:length]


def test_namespaces_and_rows_without_ids_share_no_block():
    prompts = IdPrompts(POOL)
    made = [block(prompts, n, namespace=name) for n in range(500) for name in ("a", "b", "")]
    for row in range(500):
        made += map(tuple, prompts.unshared("", row, 160).reshape(-1, 16).tolist())
    assert len(set(made)) == len(made)


def test_a_tail_with_no_id_belongs_to_its_row():
    prompts = IdPrompts(POOL)
    first, second = (prompts.traced("m", [7], 16, 20, row).tolist() for row in (0, 1))
    assert (len(first), first[:16]) == (20, second[:16])
    assert first[16] != second[16]


def test_another_process_makes_the_same_tokens():
    code = "import numpy, replay.prompts.ids as i; print(i.IdPrompts(numpy.arange(1000, 20000))"
    code += ".traced('m', [-5], 16, 16, 3).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == str(list(block(IdPrompts(POOL), -5)))


@pytest.mark.parametrize("largest", [9, 10, 151_935, 10_000_000])
def test_ids_are_spelled_as_an_encoder_would(largest):
    pool = np.unique(np.clip([0, 1, 9, 10, 99, 100, 101, 99_999, 100_000, largest], 0, largest))
    for tokens in (pool, pool[:1], pool[:0]):
        assert IdPrompts(pool).as_json(tokens).decode() == str(tokens.tolist()).replace(" ", "")

"""Choosing policies, and running a user's own."""

import inspect
import json
from collections import OrderedDict
from functools import partial

import pytest

import analysis
from tests.analysis.cache import twins
from tests.analysis.cache.traces import make_trace
from traceio import TraceError


class Queue:
    def __init__(self, capacity, renew=True):
        self.order, self.renew = OrderedDict(), renew

    def use(self, request):
        for block in reversed(request.blocks):
            self.order[block] = None
            if self.renew:
                self.order.move_to_end(block)

    def evict(self):
        return self.order.popitem(last=False)[0]


@pytest.mark.parametrize("seed", range(6))
def test_a_class_gets_the_figures_of_the_compiled_policy(seed):
    requests = twins.random_requests(seed)
    trace = make_trace([ids for _, ids in requests], model=[str(scope) for scope, _ in requests])
    study, sizes = analysis.Reuse(trace, warmup=seed), [0, 1, 7, 30, 10**6]
    own = study.policies(sizes, {"lru": Queue, "fifo": partial(Queue, renew=False)})
    assert own.equals(study.policies(sizes, ["lru", "fifo"]))
    for size in sizes:
        hits = dict(analysis.Reuse(trace).policies(size, "all").select("policy", "hits").iter_rows())
        assert hits == {name: sum(getattr(twins, name)(requests, size)) for name in hits}
        assert len(hits) == 5 and max(hits.values()) == hits["optimal"]


def test_lfu_and_s3fifo_keep_a_hot_block_through_a_scan():
    trace = make_trace([[0], [0], *([n] for n in range(1, 31)), [0]])
    table = analysis.Reuse(trace).policies(10, ["lru", "LFU", "S3-FIFO"])
    assert table.select("policy", "hits").rows() == [("lru", 1), ("lfu", 2), ("s3fifo", 2)]


def test_what_a_policy_is_told():
    seen = []

    class Spy(Queue):
        use = staticmethod(seen.append)

    trace = make_trace(
        [[5, 6], None, [5, 7]],
        seconds=[1, 2, 4],
        input_tokens=[8, 1, 7],
        output_tokens=[3, 1, None],
        session=["a", "b", "c"],
    )
    assert analysis.Reuse(trace).policies(9, Spy)["policy"].to_list() == ["Spy"]
    assert seen == [([0, 1], 0, 0, 0.0, 8, 3, "a", None), ([0, 2], 1, 1, 3.0, 7, None, "c", None)]


@pytest.mark.parametrize(
    ("policies", "said"),
    [
        ("arc", "Choose fifo"),
        ([], "at least one"),
        (Queue(1), "not an object"),
        ([Queue, partial(Queue)], "Two policies are called Queue"),
        (str, "needs the methods"),
        (type("Forgets", (Queue,), {"evict": lambda self: None}), "gave None, which is not a cached"),
        (type("Twice", (Queue,), {"evict": lambda self: 0}), "After request 0, Twice.evict"),
        (type("Many", (Queue,), {"evict": lambda self: [0, 1]}), "Return one number"),
    ],
)
def test_a_faulty_policy_is_refused(policies, said):
    with pytest.raises(TraceError, match=said):
        analysis.Reuse(make_trace([[1, 2, 3]])).policies(1, policies)


def test_the_command_loads_a_class_from_a_file(run, tiny, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(f"from collections import OrderedDict\n{inspect.getsource(Queue)}")
    _, out, _ = run("reuse", tiny, "--policy", f"lru,{file}:Queue", "--capacity-blocks", 4, "--json")
    assert [(line["policy"], line["hits"]) for line in json.loads(out)["data"]] == [("lru", 4), ("Queue", 4)]
    for wrong, said in ((f"{file}:Other", "has no class"), (file, "FILE.py:CLASS"), ("arc", "no policy")):
        status, _, err = run("reuse", tiny, "--policy", wrong)
        assert status == 2 and said in err

"""Everything public on gloo's group, backend and work is tried on both. shoal gives the same, or a listed refusal."""

import os
import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import ones

import shoal
from tests.backend.models import assert_trained_alike, make_model, train
from tests.backend.pool import Pool
from tests.backend.test_sharding import mesh_of, sharded
from tests.support.programs import ROOT
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
MINUTE = timedelta(minutes=1)

# Where shoal refuses or answers otherwise, and the words by which docs/differences.md lists that.
DIFFERENCES = {
    "group.name": "`group.name()`",
    "backend.name": "`group.name()`",
    "backend.reconfigure": "`reconfigure`",
    "backend.get_reconfigure_handle": "`reconfigure`",
    "backend.supports_reconfigure": "`reconfigure`",
}


def own(size=2):
    return torch.arange(float(size)) + 10 * dist.get_rank()


def options(kind, **fields):
    made = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def call(make, *kind):
    """A use of a method whose arguments are `make()` and options. Its value is those arguments afterwards."""

    def use(method):
        method(*(args := make()), *map(options, kind)).wait()
        return repr(args)

    return use


def at_root(value):
    return value if dist.get_rank() == 0 else []


def exchange(it, receive):
    x = own()
    (it.send([x], 1, 5) if dist.get_rank() == 0 else receive([x])).wait()
    return x.tolist()


def total(group):
    group.allreduce([x := own()]).wait()
    return x.tolist()


def reconfigure(it):
    dist.all_gather_object(handles := [None, None], it.get_reconfigure_handle())
    it.reconfigure(options("Reconfigure", uuid=7, handles=handles[::-1])).wait()
    return it.rank(), it.size(), total(it)


def new_timeout(it):
    it.set_timeout(MINUTE)
    return (it if hasattr(it, "options") else it._get_backend(CPU)).options._timeout


GATHER_ONE = call(lambda: (ones(4), own()), "Allgather")
GATHER_MANY = call(lambda: ([ones(4)], [own()]), "Allgather")
SCATTER_ONE = call(lambda: (ones(1), own()), "ReduceScatter")
SCATTER_MANY = call(lambda: ([ones(1)], [own()]), "ReduceScatter")
TRADE = call(lambda: (ones(2), own(), [], []), "AllToAll")
TO_ROOT = call(lambda: (ones(4), own()), "Gather")

# For each method, a use of it. An attribute that is no method is only read.
METHODS = {
    "allreduce": call(lambda: ([own(), own() * 2],), "Allreduce"),
    "allreduce_sparse": lambda method: method([x := own().to_sparse()], options("Allreduce")).wait() and repr(x),
    "allreduce_coalesced": call(lambda: ([own(), own(3)],), "AllreduceCoalesced"),
    "broadcast": call(lambda: ([own(), own() * 2],), "Broadcast"),
    "reduce": lambda method: method([x := own()], options("Reduce")).wait() and at_root(x.tolist()),
    "allgather": call(lambda: ([list(ones(4, 2)), list(ones(4, 2))], [own(), own() * 2]), "Allgather"),
    "allgather_coalesced": call(lambda: ([[ones(2)], [ones(2)]], [own()]), "Allgather"),
    "gather": call(lambda: (at_root([list(ones(2, 2))]), [own()]), "Gather"),
    "scatter": call(lambda: ([ones(2)], at_root([[own(), own() * 2]])), "Scatter"),
    "reduce_scatter": call(lambda: ([ones(2)], [[own(), own() * 2]]), "ReduceScatter"),
    "alltoall": call(lambda: (list(ones(2, 2)), [own(), own() * 2]), "AllToAll"),
    "barrier": call(tuple, "Barrier"),
    **dict.fromkeys(["all_gather_single", "_allgather_base"], GATHER_ONE),
    **dict.fromkeys(["all_gather_single_coalesced", "allgather_into_tensor_coalesced"], GATHER_MANY),
    **dict.fromkeys(["reduce_scatter_single", "_reduce_scatter_base"], SCATTER_ONE),
    **dict.fromkeys(["reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"], SCATTER_MANY),
    **dict.fromkeys(["all_to_all_single", "alltoall_base"], TRADE),
    **dict.fromkeys(["gather_single", "gather_into_tensor"], TO_ROOT),
    "monitored_barrier": lambda method: method(MINUTE, wait_all_ranks=True),
    "send": lambda method: exchange(method.__self__, lambda x: method.__self__.recv(x, 0, 5)),
    "recv": lambda method: exchange(method.__self__, lambda x: method(x, 0, 5)),
    "recv_anysource": lambda method: exchange(method.__self__, lambda x: method(x, 5)),
    # gloo's own can hang on torch 2.13, so these two have tests of their own.
    **dict.fromkeys(["split_group", "merge_remote_group"], lambda method: None),
    "reconfigure": lambda method: reconfigure(method.__self__),
    "set_timeout": lambda method: new_timeout(method.__self__),
    "get_backend": lambda method: method(CPU) is method.__self__._get_backend(CPU),
    "get_group_store": lambda method: isinstance(method(), dist.Store),
    "get_reconfigure_handle": lambda method: type(method()),
    "boxed": lambda method: type(method()),
    "unbox": lambda method: None,  # a static method of torch's, which test_tracing.py uses
    "supports_tensor_alloc": lambda method: method(CPU),
    "allocate_tensor": lambda method: method(1, dtype=torch.int8, device=CPU),
    "eager_connect_single_device": lambda method: method(CPU),
    "create_device": lambda method: type(method(interface="lo")),
    "create_default_device": lambda method: type(method()),
    "setUsePgForSymmMemRendezvous": lambda method: method(False),
    "shrink": lambda method: method([1]),
    "split": lambda method: None,  # through split_group
    "merge": lambda method: None,  # through merge_remote_group
    **dict.fromkeys(["register_pre_hook", "register_post_hook", "register_abort_hook"], lambda add: add(1, print)),
    **dict.fromkeys(["unregister_pre_hook", "unregister_post_hook", "unregister_abort_hook"], lambda drop: drop(1)),
    "wait": lambda method: (method(), method(MINUTE), method(timeout=60.0)),
    "result": lambda method: repr(method()),
    "get_future": lambda method: repr(method().value()),
}
SHOWN = {
    "options": lambda value: (value.backend, value._timeout, value.global_ranks_in_group, value._threads),
    "group_name": type,
}


def outcome(thing, name):
    """A method with no entry above is called without arguments. If it needs some, that fails the test."""
    try:
        value = getattr(thing, name)
        if isinstance(value, type):
            return "a class"
        return repr(
            METHODS.get(name, lambda method: method())(value) if callable(value) else SHOWN.get(name, repr)(value)
        )
    except (RuntimeError, ValueError):
        return "refused"
    except TypeError as error:
        if "Unable to convert function return value" not in str(error):  # as `Work.exception` on torch 2.11
            raise
        return "refused"


def survey(names=None):
    """The outcome of each name. Each gets a new group, as some end it."""
    found = {}
    for name in names or public_names():
        kind, attribute = name.split(".")
        group = dist.new_group(timeout=timedelta(seconds=20))
        found[name] = outcome(things(group)[kind], attribute)
        dist.barrier()
        dist.destroy_process_group(group)
    return found


def things(group):
    (work := group.allreduce([own()])).wait()
    return {"group": group, "backend": group._get_backend(CPU), "work": work}


def public_names():
    all_of = things(dist.group.WORLD).items()
    return [f"{kind}.{name}" for kind, thing in all_of for name in dir(thing) if name[0] != "_" or name in METHODS]


@pytest.fixture(scope="module")
def gloo():
    return run_ranks(2, lambda _: survey(), backend="gloo", env=LOOPBACK)


@pytest.fixture(scope="module")
def dropped_in(tmp_path_factory):
    url = f"file://{tmp_path_factory.mktemp('store')}/store"
    pool = Pool(2, backend=None, env=LOOPBACK)
    pool.run(lambda rank: (shoal.drop_in(), dist.init_process_group("gloo", url, rank=rank, world_size=2)))
    yield pool
    pool.close()


def test_what_works_on_gloo_gives_the_same_on_shoal_or_is_listed(gloo, dropped_in):
    names = list(gloo[0])
    assert sum(value != "refused" for value in gloo[0].values()) > 60
    for theirs, ours in zip(gloo, dropped_in.run(lambda _: survey(names)), strict=True):
        differing = {name: (theirs[name], ours[name]) for name in names if theirs[name] not in (ours[name], "refused")}
        assert {name: pair for name, pair in differing.items() if name not in DIFFERENCES} == {}
        assert DIFFERENCES.keys() & set(names) <= differing.keys()
    page = (ROOT / "docs" / "differences.md").read_text()
    assert all(words in page for words in DIFFERENCES.values())


def test_no_arguments_crash_a_method_or_get_an_obscure_error():
    def junk():
        x = ones(2)
        plain = [None, -1, 0, 1, 1 << 70, 0.5, "text", b"", object(), {}, timedelta(-1), CPU, dist.ReduceOp.MAX]
        lists = [[], [None], [0], [0, 0], [[]], [x], [x, x], [[x]], [[x], None], [x.to_sparse()], [[x.long()]], (x,)]
        tensors = [x, ones(()), ones(0), ones(2, 2).t(), x.to("meta"), x.bool(), x.to_sparse(), x.cfloat().conj()]
        return [*plain, *lists, *tensors, options("Allreduce"), options("Broadcast", rootTensor=9), options("Barrier")]

    def run(_):
        draw, obscure, refusals = random.Random(0), {}, 0
        for name in public_names():
            kind, attribute = name.split(".")
            thing = things(group := dist.new_group(backend="shoal", timeout=timedelta(seconds=5)))[kind]
            owner = next((base for base in type(thing).__mro__ if attribute in vars(base)), object)
            if not owner.__module__.startswith("shoal") or not callable(vars(owner)[attribute]):
                continue
            for _ in range(400):
                args = draw.choices(junk(), k=draw.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]))
                try:
                    getattr(thing, attribute)(*args)
                except (TypeError, ValueError, RuntimeError):
                    refusals += 1
                except Exception as error:
                    obscure[name] = f"{args}: {error!r}"
            group.abort()
        return obscure, refusals > 10_000

    assert run_ranks(1, run, backend="gloo", env=LOOPBACK) == [({}, True)]


def test_under_drop_in_a_group_has_one_backend_name_wherever_torch_asks(dropped_in):
    def run(_):
        c10d, names = dist.distributed_c10d, set()
        for group in dist.group.WORLD, dist.new_group(), mesh_of(2).get_group():
            names |= {dist.get_backend(group), group._get_backend_name(), group._get_backend(CPU).options.backend}
            names |= {pair.partition(":")[2] for pair in c10d._get_pg_config(group)["backend_config"].split(",")}
        return names | {dist.group.WORLD.split_group([0, 1])._get_backend_name()}

    assert dropped_in.run(run) == [{"gloo"}] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_a_timeout_that_torch_lowers_takes_effect(backend, dropped_in):
    def run(rank):
        group = dist.new_group(backend=backend)
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
            with pytest.raises(shoal.Timeout, match=r"0\.3 s"):
                dist.barrier(group)
            dist.group.WORLD.get_group_store().set(backend, "")
        dist.group.WORLD.get_group_store().wait([backend])

    dropped_in.run(run)


@pytest.mark.parametrize("op", ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
def test_several_tensors_from_each_rank_are_reduced_as_on_gloo(op, pair):
    def run(rank):
        results = []
        for backend in "shoal", "gloo":
            os.environ.update(LOOPBACK)
            tensors = [torch.tensor([3, 5 + n, 7 * rank + 1]) + n for n in range(3)]
            dist.new_group(backend=backend).allreduce(tensors, getattr(dist.ReduceOp, op)).wait()
            results.append([tensor.tolist() for tensor in tensors])
        assert results[0] == results[1]

    pair.run(run)


def test_a_split_numbers_its_ranks_as_gloos_does_and_leaves_the_others_out(trio):
    def run(rank):
        part = dist.group.WORLD.split_group([0, 2], group_name=f"evens {dist.get_pg_count()}")
        return part and (part.rank(), part.size(), total(part))

    assert trio.run(run) == [(0, 2, [20, 22]), None, (1, 2, [20, 22])]


def test_jobs_that_share_only_a_store_merge_into_one_group(tmp_path):
    def run(process):
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        merged = dist.group.WORLD.merge_remote_group(dist.FileStore(str(tmp_path / "store")), 3, MINUTE, "all", "jobs")
        merged.allreduce([x := torch.tensor([process + 1])]).wait()
        return merged.rank(), merged.size(), merged.group_name, merged.group_desc, x.item()

    assert sorted(run_ranks(3, run)) == [(rank, 3, "all", "jobs", 6) for rank in range(3)]


def test_fsdp2_may_ask_the_group_for_its_buffers(pair):
    def run(rank):
        model = sharded(make_model(), mesh_of(2))
        for module in (model, *model[::2]):
            module.set_allocate_memory_from_process_group_for_comm(True)
        assert_trained_alike(train(model, [rank]), train(make_model(), range(2)))

    pair.run(run)


@pytest.mark.parametrize("setting", [{"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"SHOAL_CHECK": "lines"}, {}], ids=str)
def test_shapes_are_compared_on_request(setting):
    def run(rank):
        dist.set_debug_level_from_env()
        calls = [
            lambda x, group: dist.all_reduce(x, group=group),
            lambda x, group: dist.broadcast(x, 0, group=group),
            lambda x, group: dist.all_gather([x.clone(), x.clone()], x, group=group),
        ]
        caught = 0
        for make in calls:
            make(ones(3, 5), group := dist.new_group())  # a call that has worked before gets no less of a check
            try:
                make(ones((3, 5) if rank else (5, 3)), group)
            except shoal.Mismatch as error:
                caught += "float32[5, 3]" in str(error) and "float32[3, 5]" in str(error)
        return caught

    assert run_ranks(2, run, backend="shoal", env=setting) == [3 if setting else 0] * 2

"""Work in processes of its own: ranks on loopback, or a run that is to be killed or limited."""

import faulthandler
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch

DDP = {"ddp_backend": "gloo"}
# A server that has imported the libraries once, and has no threads, forks each process.
_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*modules):
    _CONTEXT.set_forkserver_preload(["tests.support.quiet", "tests.support.toys", *modules])


preload()


def _settings():
    return {name: value for name, value in os.environ.items() if name.startswith(("OBSERVATORY", "OTEL"))}


def _as_a_node(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node-{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")


def _main(work, args, environment, folder, rank, world, backend):
    faulthandler.dump_traceback_later(60, exit=True)  # a hang fails, and shows where
    multiprocessing.set_start_method("fork", force=True)
    for name in _settings():
        del os.environ[name]
    os.environ.update(environment)
    tempfile.tempdir = folder
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        if backend != "gloo":
            _as_a_node(rank)
        torch.distributed.init_process_group(backend, init_method=f"file://{folder}/meet", rank=rank, world_size=world)
    torch.save(work(*args), f"{folder}/{rank}.result")
    os._exit(0)


def start(work, *args, world=1, backend="gloo"):
    folder = tempfile.mkdtemp()
    processes = [
        _CONTEXT.Process(target=_main, args=(work, args, _settings(), folder, rank, world, backend))
        for rank in range(world)
    ]
    for process in processes:
        process.start()
    return folder, processes


def on_ranks(work, *args, world=2, backend="gloo"):
    """Returns each rank's result. `work` must be a module's function, and finds its rank in torch.distributed."""
    folder, processes = start(work, *args, world=world, backend=backend)
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * world, "a rank hung or raised"
    return [torch.load(Path(folder, f"{rank}.result"), weights_only=False) for rank in range(world)]


def apart(work, *args):
    return on_ranks(work, *args, world=1)[0]

"""The process group that libraries ask for on this device. It takes each tensor through the host and gloo."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


class ThroughTheHost(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _done(self, tensors, copies):
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy.view_as(tensor))
        future = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    def allreduce(self, tensors, options):
        self._gloo.allreduce(copies := [tensor.cpu() for tensor in tensors], options).wait()
        return self._done(tensors, copies)

    def broadcast(self, tensors, options):
        self._gloo.broadcast(copies := [tensor.cpu() for tensor in tensors], options).wait()
        return self._done(tensors, copies)

    def allgather(self, outputs, inputs, options=None):
        copies = [tensor.cpu() for tensor in outputs[0]]
        self._gloo.allgather([copies], [inputs[0].cpu()]).wait()
        return self._done(outputs[0], copies)

    def all_gather_single(self, output, tensor, options=None):
        return self.allgather([[part.view_as(tensor) for part in output.chunk(self.size())]], [tensor])

    _allgather_base = all_gather_single

    def reduce_scatter_single(self, output, tensor, opts):
        self._gloo.allreduce([total := tensor.cpu()]).wait()
        part = total.chunk(self.size())[self.rank()]
        return self._done([output], [part / self.size() if opts.reduceOp == dist.ReduceOp.AVG else part])

    _reduce_scatter_base = reduce_scatter_single

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        return self._done([], [])

    def _get_sequence_number_for_group(self):
        return self._gloo._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self):
        pass

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return "hccl"

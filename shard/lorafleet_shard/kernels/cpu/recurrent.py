"""Launches the CPU's kernels for a recurrent block."""

import math

from torch import Tensor

from lorafleet_shard.kernels import Recurrence
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.plan import Plan
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.kernels.workspace import Workspace

JOB_CHANNELS = 1024  # the most channels in one job of the convolution


class RecurrentLaunches:
    """`Kernels.recur` for a CPU. Only a model with recurrent layers makes one, and so compiles these kernels."""

    def __init__(self, workspace: Workspace, plan: Plan, thread_pool: ThreadPool, buffers: ActivationBuffers) -> None:
        self._workspace = workspace
        self._plan = plan
        self._thread_pool = thread_pool
        self._buffers = buffers
        self._convolve_kernel = library.load("recurrent.convolve")
        self._scan_kernel = library.load("recurrent.scan")
        self._gated_norm_kernel = library.load("recurrent.gated_norm", workspace.device.dtype_name)

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, token_jobs: int) -> Tensor:
        """`token_jobs` is the number of jobs for a kernel that works token by token."""
        plan = self._plan
        shape = recurrence.shape
        histories, states = self._workspace.states[recurrence.layer]
        convolved = self._buffers.empty(plan.tokens, shape.channels)
        out = self._buffers.empty(plan.tokens, shape.value_size)
        jobs_per_entry = math.ceil(shape.channels / JOB_CHANNELS)
        self._thread_pool.launch(
            self._convolve_kernel, plan.entry_count * jobs_per_entry,
            qkv, convolved, histories, plan.entries, jobs_per_entry,
            recurrence.conv_weight, recurrence.conv_bias, shape.channels, shape.conv_width,
        )  # fmt: skip
        self._thread_pool.launch(
            self._scan_kernel, plan.entry_count * shape.num_value_heads,
            convolved, gates, gates.shape[1], states, plan.entries,
            shape.num_key_heads, shape.num_value_heads, shape.key_dim, shape.value_dim,
            recurrence.decay_rates, recurrence.time_step_bias, recurrence.skip, recurrence.delta_rule,
        )  # fmt: skip
        self._thread_pool.launch(
            self._gated_norm_kernel, token_jobs,
            convolved, shape.channels, gates, gates.shape[1], out, plan.tokens, shape.value_size,
            recurrence.norm_group_size, recurrence.norm.weight, self._workspace.model_config.rms_norm_eps,
            recurrence.delta_rule,
        )  # fmt: skip
        return out

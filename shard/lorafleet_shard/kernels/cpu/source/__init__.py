"""The kernels' source, which only the compiler imports. This module has what the host must agree on with them.

A kernel is a function of `(job, jobs, ...)`. As on a GPU's grid, it is called once for each job, on any thread, and
no job depends on another. It works on bare pointers, so nothing checks bounds: `rows.Rows` has checked every index.
"""

# A launch is a line of 64-bit words. The counters that threads fight over lie a cache line away from the rest.
TAKEN = 0  # jobs that a thread has started
DONE = 1
FUNCTION = 9  # the kernel's address; 0 ends a list of launches
JOBS = 10
ARGUMENTS = 11
LAUNCH_WORDS = 40

"""Fixtures for the tests of the CPU kernels."""

import pytest
import torch


@pytest.fixture
def three_threads():
    """More than the other tests use, so that jobs really run side by side."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)

"""The reuse of activation buffers from one step to the next."""

from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers


def test_a_buffer_is_given_out_again_only_when_no_view_of_it_is_left():
    buffers = ActivationBuffers(max_tokens=8)
    view = buffers.empty(4, 32)[1:]
    address = view.data_ptr() - 4 * 32
    other = buffers.empty(4, 32)
    assert other.data_ptr() != address
    del view
    assert buffers.empty(8, 32).data_ptr() == address


def test_widths_that_differ_a_little_share_one_buffer():
    buffers = ActivationBuffers(max_tokens=8)
    assert len({buffers.empty(8, width).data_ptr() for width in (7560, 7528, 7616, 7400, 7960)}) == 1

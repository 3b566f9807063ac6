"""The views print no notes, so they warn of work that a count missed."""

import threading

import pytest
import torch
from torch import nn

from flopmeter.compat.flop_counter import FlopCounterMode


def test_a_view_warns_of_work_in_another_thread():
    layer, x = nn.Linear(6, 6), torch.ones(8, 6)
    with pytest.warns(UserWarning, match="other threads is not counted"), FlopCounterMode(display=False) as counter:
        layer(x)
        thread = threading.Thread(target=layer, args=(x,))
        thread.start()
        thread.join()
    assert counter.get_total_flops() == 2 * 8 * 6 * 6  # the first call alone

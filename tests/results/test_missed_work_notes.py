"""Outputs that leave most notes out still show those on missed work."""

import threading

import torch
from torch import nn

import flopmeter as fm
from flopmeter.render import comparison


def test_a_diff_and_a_comparison_name_the_side_that_missed_work():
    layer, x = nn.Linear(6, 6), torch.ones(8, 6)
    with fm.record(layer) as recording:
        layer(x)
        thread = threading.Thread(target=layer, args=(x,))
        thread.start()
        thread.join()
    whole, partial = fm.count(layer, x), recording.report
    missed = [note for note in fm.diff(whole, partial).notes if "other threads" in note]
    assert missed
    assert all(note.startswith("In the second report") for note in missed)
    assert any("other threads" in note for note in comparison.grid([whole.tables, partial.tables]).notes)

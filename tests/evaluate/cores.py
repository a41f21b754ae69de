from contextlib import contextmanager

import torch


@contextmanager
def cores(number):
    """Train as on a machine with so many cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(number)
    try:
        yield
        assert torch.get_num_threads() == number
    finally:
        torch.set_num_threads(before)

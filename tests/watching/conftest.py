import pytest
import torch.distributed as dist

from gradclinic import torch_compat


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    """An earlier test of this process may have compiled something, which limits the replay."""
    monkeypatch.setattr(torch_compat, "compiler_was_used", lambda: False)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()

"""The search of the script's variables for tensors that have a graph."""

import torch

from gradclinic import watch
from gradclinic.watching.record.holders import computed_tensors


def paths():
    return [holder.path for _, holder in computed_tensors([])]


def test_the_run_itself_is_not_searched(tmp_path):
    with watch(save_to=tmp_path, quiet=True) as run:
        run.kept = kept = torch.ones(1, requires_grad=True) * 2  # noqa: F841
    found = paths()
    assert "kept" in found
    assert "run.kept" not in found


def test_an_object_of_a_class_without_a_module_is_searched():
    kind = eval("type('Made', (), {})", {})
    meter = kind()
    meter.total = torch.ones(1, requires_grad=True) * 2
    assert "meter.total" in paths()

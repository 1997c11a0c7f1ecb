"""Every verb follows the model's device, and not torch's default.

The meta device stands in for a second one: a tensor that is made there by mistake holds no numbers,
so whatever uses it fails.
"""

import pytest
import tiny
import torch
from tiny import close

import alti_lens as al
from alti_lens.host.loading.common import choose_device
from alti_lens.methods import registry
from alti_lens.request import memory

CLEAN, CORRUPTED = [3, 4, 5, 6], [3, 9, 5, 6]
CALLS = {
    "alti": lambda model: al.alti(model, [CLEAN, CLEAN[:2]])[0].merge({"a": [1, 2]}).scores,
    "plus": lambda model: al.alti_plus(model, CLEAN, [5, 6]).source,
    "routes": lambda model: al.routes(model, CLEAN).heads,
    "compare": lambda model: al.compare(model, CLEAN, CORRUPTED, 5, 7).token_scores,
    **{
        m: lambda model, m=m: al.attribute(model, CLEAN, 5, method=m).scores
        for m in registry.methods("tokens")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_under_another_default_device(name):
    model = tiny.hugging_face("llama")
    expected = CALLS[name](model)
    with torch.device("meta"):
        found = CALLS[name](model)
    close(found, expected)


def test_mps_is_chosen_only_when_asked_for(monkeypatch):
    monkeypatch.delenv("TRANSFORMERLENS_ALLOW_MPS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device(None).type == "cpu"


def test_a_memory_limit_below_the_root_group_is_found(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slurm/job_7/step_0\n")
    (step := tmp_path / "sys/fs/cgroup/slurm/job_7/step_0").mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    (step.parent / "memory.max").write_text("4096\n")
    assert memory._group_limit(tmp_path) == 4096

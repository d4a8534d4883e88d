import os

import pytest
import torch

DEVICES = os.environ.get("TEST_DEVICES", "cpu cuda" if torch.cuda.is_available() else "cpu").split()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    from fusepass import context

    for name in [name for name in os.environ if name.startswith("FUSEPASS_")]:
        monkeypatch.delenv(name)
    context._warned.clear()
    torch.manual_seed(0)
    torch.compiler.reset()

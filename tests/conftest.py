import os

import pytest
import torch

import fusepass
from fusepass import context

DEVICES = os.environ.get("TEST_DEVICES", "cpu cuda" if torch.cuda.is_available() else "cpu").split()

if "fusepass" not in torch.compiler.list_backends():  # a checkout that is not installed
    torch._dynamo.register_backend(fusepass.backend, name="fusepass")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FUSEPASS_")]:
        monkeypatch.delenv(name)
    context._warned.clear()
    torch.manual_seed(0)
    torch.compiler.reset()

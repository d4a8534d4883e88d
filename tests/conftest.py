import gc
import os
from functools import partial

import pytest
import torch
from helpers import unfused
from overhead import trim_torch, with_large_stack

import fusepass
from fusepass import log
from fusepass._torch import inductor
from fusepass.deferred.sites import Site
from fusepass.kernels.rows import launching, operators
from fusepass.rows import sites

DEVICES = os.environ.get("TEST_DEVICES", "cpu cuda" if torch.cuda.is_available() else "cpu").split()

if "fusepass" not in torch.compiler.list_backends():  # a checkout that is not installed
    torch._dynamo.register_backend(fusepass.backend, name="fusepass")
trim_torch()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def graphs(monkeypatch):
    """The real backend as far as Inductor. Autograd traces each graph, and none is compiled."""
    seen, aot_eager = [], torch._dynamo.lookup_backend("aot_eager")

    def trace(gm, inputs, *_):
        seen.append(gm)
        return aot_eager(gm, inputs)

    monkeypatch.setattr(inductor, "compile_graph", trace)
    monkeypatch.setattr(inductor, "lacks_compiler_for", lambda *_: False)
    return seen


@pytest.fixture
def no_row_kernels(monkeypatch):
    monkeypatch.setattr(launching, "built", unfused)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(inductor, "cpp_compiler", lambda: None)


@pytest.fixture
def made_whole(monkeypatch):
    """The reasons for which deferred logits have been made whole, or their gradient has."""
    reasons, report = [], Site.report_whole

    def note(self, is_training, logit_bytes, reason):
        reasons.append(reason)
        report(self, is_training, logit_bytes, reason)

    monkeypatch.setattr(Site, "report_whole", note)
    return reasons


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FUSEPASS_")]:
        monkeypatch.delenv(name)
    log._warned.clear()
    operators.supervisor_for.cache_clear()
    sites.SITES.clear()
    torch.manual_seed(0)
    torch.compiler.reset()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("early") is None)


def pytest_collection_finish():
    """Collections that walk all of torch's objects would take a tenth of the run."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", partial(with_large_stack, pyfuncitem.obj))
        return (yield)

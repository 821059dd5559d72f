"""These tests run on a card if there is one, and else under Triton's interpreter."""

import importlib.util

import pytest

from lknn.gpu.devices import is_interpreted


@pytest.fixture(autouse=True)
def _somewhere_to_run(request):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if request.node.get_closest_marker("card") and is_interpreted():
        pytest.skip("needs a CUDA card")

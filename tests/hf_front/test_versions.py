"""A library of a version that does not fit is named, with the one that does."""

import importlib
import re
import sys
from types import SimpleNamespace

import pytest

from hushgrad import HushgradError
from hushgrad._core.extras import require_version


@pytest.mark.parametrize(
    ("front", "package", "version", "wanted"),
    [
        ("hf", "transformers", "4.57.6", "transformers>=5.4,<6"),
        ("hf", "transformers", "5.3.0", "transformers>=5.4,<6"),
        ("hf", "transformers", "6.0.0.dev0", "transformers>=5.4,<6"),
        ("hf", "accelerate", "0.34.2", "accelerate>=1.3"),
        ("trl", "transformers", "5.10.1", "transformers>=5.27,<6"),
        ("trl", "trl", "1.21.0", "trl>=1.20,<1.21"),
    ],
)
def test_the_import_names_the_version_that_is_needed(front, package, version, wanted, monkeypatch):
    for name, installed in ({"transformers": "5.27.1", "accelerate": "1.16.0"} | {package: version}).items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=installed))
    monkeypatch.delitem(sys.modules, f"hushgrad.{front}", raising=False)
    with pytest.raises(
        HushgradError, match=re.escape(f"needs {wanted}, but {version} is installed")
    ) as raised:
        importlib.import_module(f"hushgrad.{front}")
    assert isinstance(raised.value, ImportError)


@pytest.mark.parametrize("version", ["5.4.0", "5.10.1", "5.28.0.dev0"])
def test_versions_are_compared_as_numbers(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__=version))
    assert require_version("transformers", extra="hf", purpose="This") is None

import dataclasses
from types import SimpleNamespace

import jax
import pytest

from splinterjax.kernels.runtime import mosaic_support
from splinterjax.kernels.runtime.mosaic_support import MOSAIC_SETTING, supports_mosaic


@dataclasses.dataclass(eq=False)
class Gpu:
    compute_capability: str
    runtime: str = "PJRT C API\ncuda 13000"
    device_kind = "NVIDIA"

    @property
    def client(self):
        return SimpleNamespace(platform_version=self.runtime)


@pytest.fixture(autouse=True)
def toolkit(tmp_path, monkeypatch):
    """Put a `ptxas` of some release first on PATH, with a recent jax."""

    def install(release):
        (tmp_path / "ptxas").write_text(f"#!/bin/sh\necho 'Cuda tools, release {release}, V0'\n")
        (tmp_path / "ptxas").chmod(0o755)

    install("13.0")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv(MOSAIC_SETTING, raising=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 2))
    mosaic_support._toolkit_suits.cache_clear()
    yield install
    mosaic_support._toolkit_suits.cache_clear()


def supports(*capabilities, **options):
    gpus = [Gpu(each, **options) for each in capabilities]
    return supports_mosaic(gpus, gpus[0])


@pytest.mark.parametrize("card", ["8.0", "8.9", "9.0", "10.0", "12.0"])
def test_known_cards_get_mosaic_unless_it_is_turned_off(card, monkeypatch):
    assert supports(card, card)
    monkeypatch.setenv(MOSAIC_SETTING, "0")
    assert not supports(card)


@pytest.mark.parametrize("cards", [["7.5"], ["99.0"], ["gfx942"], ["9.0", "8.0"], ["10.0", "12.0"]])
def test_old_unknown_and_mixed_cards_do_not(cards):
    assert not supports(*cards)


def test_any_other_doubt_means_no_mosaic():
    assert not supports_mosaic([], Gpu("9.0"))
    assert not supports_mosaic([Gpu("8.0")], jax.devices("cpu")[0])
    assert not supports("9.0", runtime="rocm 60342")


def test_an_old_jax_serves_only_hopper(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert [supports(card) for card in ("8.0", "9.0", "10.0")] == [False, True, False]


@pytest.mark.parametrize(
    ("card", "release", "runtime"),
    [("10.0", "12.4", 13000), ("12.0", "12.4", 12090), ("8.0", "13.0", 12090), ("9.0", "?", 13000)],
)
def test_an_unsuitable_toolkit_is_named_and_avoided(card, release, runtime, toolkit, tmp_path):
    toolkit(release)
    with pytest.warns(RuntimeWarning, match=str(tmp_path)):
        assert not supports(card, runtime=f"cuda {runtime}")


def test_an_older_toolkit_serves_an_older_card(toolkit):
    toolkit("12.4")
    assert supports("8.0")

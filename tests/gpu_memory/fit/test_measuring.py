"""`tk.fit` where there is CUDA, on the mock driver."""

import json

import pytest

from tests.gpu_memory.fit.jobs import WEIGHT_BYTES
from trainkit.units import GiB, MiB


@pytest.fixture(scope="module")
def found(mock_cuda):
    return json.loads(mock_cuda("-m", "tests.gpu_memory.fit.on_mock", capacity="2GiB").stdout)


@pytest.mark.mock_cuda
@pytest.mark.parametrize("name", ["measured", "expandable"])
def test_with_room_it_measures_and_the_ledger_is_nvmls_figure(found, name):
    report = found[name]
    facts, ledger = report["facts"], report["facts"]["ledger"]
    assert (report["basis"], report["basis_of"]["ledger"], facts["method"]) == ("measured", "measured", "cuda")
    assert (facts["gpu_bytes"], ledger["context"]) == (2 * GiB, 300 * MiB)
    assert sum(ledger.values()) == facts["peak_reserved_bytes"] + 300 * MiB
    assert (ledger["parameters"], ledger["optimizer state"]) == (WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    for key, predicted in facts["predicted"].items():
        assert predicted == pytest.approx(facts[key], rel=0.02)


@pytest.mark.mock_cuda
def test_the_largest_batch_is_modelled_even_beside_a_measurement(found):
    report = found["measured"]
    assert report["facts"]["largest_batch"] > report["facts"]["batch_size"]
    assert report["basis_of"]["largest_batch"] == "modelled"


@pytest.mark.mock_cuda
def test_without_room_it_models(found):
    report = found["no room"]
    assert (report["basis"], report["facts"]["fits"]) == ("modelled", True)
    assert report["facts"]["peak_allocated_bytes"] > 2 * GiB
    assert "has only" in json.dumps(report["exhibits"])


@pytest.mark.mock_cuda
def test_running_out_overrules_the_prediction(found):
    report = found["ran out"]
    assert (report["verdict"], report["facts"]["fits"]) == ("faulty", False)
    assert "CUDA out of memory" in json.dumps(report["findings"][0])


@pytest.mark.mock_cuda
def test_running_out_says_nothing_about_a_larger_card(found):
    report = found["ran out of a smaller card"]
    assert (report["basis"], report["facts"]["fits"]) == ("modelled", True)
    assert "it ran out of" in json.dumps(report["exhibits"])


@pytest.mark.mock_cuda
def test_what_cannot_be_traced_is_still_measured(found):
    report = found["untraceable"]
    assert (report["verdict"], report["basis"], report["facts"]["largest_batch"]) == ("healthy", "measured", None)


@pytest.mark.mock_cuda
@pytest.mark.parametrize("name", ["ddp", "ddp views"])
def test_buckets_cost_what_real_ddps_do(found, name):
    modelled = found[name]["modelled"]["facts"]["peak_allocated_bytes"]
    assert modelled == pytest.approx(found[name]["real"], rel=0.02)

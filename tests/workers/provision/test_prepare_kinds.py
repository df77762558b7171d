"""Which models a launcher runs whole as embedding models."""

import shutil

import pytest

from petalgate_common.config.provision_messages import JoinParams, PrepareRequest
from petalgate_common.model_store.store import ModelStore
from petalgate_worker.provision.prepare import prepare
from tests.support.pooling_models import modules, write_json


@pytest.mark.parametrize(
    ("options", "last_module", "kind"),
    [
        ({}, "Normalize", "embedding"),
        ({"blocks": (0, 2)}, "Normalize", "chat"),
        ({"max_memory": "600K"}, "Normalize", "chat"),
        ({}, "Unknown", "chat"),
    ],
)
def test_a_language_model_with_its_own_pooling_is_split_only_where_it_has_to_be(
    tiny, tmp_path, options, last_module, kind
):
    files = {
        "modules.json": modules("Transformer", "Pooling", last_module),
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True},
    }
    folder = write_json(shutil.copytree(tiny, tmp_path / "model"), files)
    params = JoinParams(
        machine="a" * 16, shelf=ModelStore(folder=tmp_path / "store", blobs=tmp_path / "blobs")
    )
    plan = prepare(PrepareRequest(model=str(folder), device="cpu", enrolment=params, **options))
    assert (plan.kind, bool(plan.nodes)) == (kind, kind == "chat")

import pytest

pytest.importorskip("hypercorn")

from tests.support.desk import visit

pytestmark = pytest.mark.real_model


def test_a_day_at_the_desk(llama_url, tmp_path):
    assert "4 euros" in visit(llama_url, tmp_path)

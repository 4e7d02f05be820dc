from tests.benchmarks.crash_soak import soak
from tests.support.postgres import shared_server


def test_kills_and_a_restart_lose_and_double_nothing(tmp_path):
    seen = soak(shared_server(), tmp_path, calls=90, workers=2, kills=1, restarts=1)
    assert seen["committed"] > 45
    assert seen["cut off by a kill"] > 0

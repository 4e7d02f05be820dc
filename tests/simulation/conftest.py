import pytest

pytest.register_assert_rewrite("tests.simulation.users")

from tests.simulation.running import each_fact_is_a_moment  # noqa: E402, F401

import pytest


@pytest.fixture
def prepare():
    from accelerate.data_loader import prepare_data_loader
    from accelerate.state import GradientState, PartialState

    yield prepare_data_loader
    PartialState._reset_state()
    GradientState._reset_state()

import pickle
import traceback

import pytest

import distopt
from distopt.checkpoint.manifest import NewerFormat
from distopt.kernels.interface import ArgumentError
from distopt.runtime import Disagreement


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Disagreement", "StrategyError.Disagreement"),
        ("NewerFormat", "CheckpointError.NewerFormat"),
        ("ArgumentError", "DistoptError.ArgumentError"),
        ("CommunicationError", "CommunicationError"),
    ],
)
def test_an_error_prints_under_its_public_name_and_keeps_its_class_between_ranks(name, shown):
    private = {"Disagreement": Disagreement, "NewerFormat": NewerFormat, "ArgumentError": ArgumentError}
    error = (private.get(name) or getattr(distopt, name))("Why.")
    assert traceback.format_exception_only(error) == [f"distopt.{shown}: Why.\n"]
    assert isinstance(error, getattr(distopt, shown.partition(".")[0]))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.args) == (pickle.loads(pickle.dumps(type(error))), error.args)
    assert type(copy) is type(error)

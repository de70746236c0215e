import pytest

from trainkit.errors import BadInput
from trainkit.lab import split_arguments


def test_the_folder_may_stand_anywhere_among_jupyterlabs_options():
    assert split_arguments(["--no-browser", "mine"]) == ("mine", ["--no-browser"])
    assert split_arguments(["--port", "8890", "mine", "--ip=::1"]) == ("mine", ["--port", "8890", "--ip=::1"])
    assert split_arguments(["--port", "8890"]) == ("trainkit-lessons", ["--port", "8890"])
    with pytest.raises(BadInput, match="one folder"):
        split_arguments(["my", "lessons"])

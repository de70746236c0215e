"""The model, its constructor's arguments and its input, worked out in this process."""

import sys

import pytest

from tests.alone.models import IMPORTS
from trainkit.errors import BadInput
from trainkit.inject import journal
from trainkit.inject.loop import inputs, model_alone
from trainkit.inject.loop.options import ModelAlone
from trainkit.run.source import Source


@pytest.fixture
def choose(monkeypatch):
    told = {}
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(journal, "tell", told.__setitem__)
    monkeypatch.setattr(model_alone, "_give_up_on_large_models", lambda: None)
    monkeypatch.setattr("builtins.__file__", None, raising=False)
    monkeypatch.setattr("builtins.display", None, raising=False)

    def choose(code):
        model_alone._choose(Source(code, "Cell In[1]"), ModelAlone())
        return told.get("model") or told["cannot_guess"]

    return choose


def net(layers, forward, inputs="x", arguments="", name="Net"):
    return f"""
class {name}(nn.Module):
    def __init__(self, {arguments}):
        super().__init__()
        {layers}

    def forward(self, {inputs}):
        {forward}
"""


INPUTS = {
    "Linear after flatten": (
        net("self.a, self.b = nn.Conv2d(1, 2, 5), nn.Linear(2 * 36 * 36, 3)", "return self.b(self.a(x).flatten(1))"),
        "`x` [2, 1, 40, 40] float32",
    ),
    "a view that hides a wrong size": (
        net("self.a, self.b = nn.Conv2d(1, 2, 1), nn.Linear(2048, 3)", "return self.b(self.a(x).view(-1, 2048))"),
        "`x` [2, 1, 32, 32] float32",
    ),
    "an image that is not square": (
        net("self.a, self.b = nn.Conv2d(1, 1, 1, 16), nn.Linear(7 * 6, 3)", "return self.b(self.a(x).flatten(1))"),
        "`x` [2, 1, 97, 96] float32",
    ),
    "video": (net("self.a = nn.Conv3d(3, 2, 3)", "return self.a(x)"), "`x` [2, 3, 16, 64, 64] float32"),
    "audio": (net("self.a = nn.Conv1d(1, 2, 400, 160)", "return self.a(x)"), "`x` [2, 1, 512] float32"),
    "tokens and a mask": (
        net(
            "self.a, self.b = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)",
            "return self.b(self.a(ids), src_key_padding_mask=padding_mask).flatten(0, 1)",
            "ids, padding_mask",
        ),
        "`ids` [2, 16] int64, `padding_mask` [2, 16] bool",
    ),
    "lengths, as a list": (
        net("self.a = nn.GRU(4, 2)", "return self.a(nn.utils.rnn.pack_padded_sequence(x, lens, True))[1]", "x, lens"),
        "`x` [2, 16, 4] float32",
    ),
    "a graph": (
        net("self.w = nn.Parameter(torch.ones(7, 3))", "return torch.mm(adj, torch.mm(x, self.w))", "x, adj"),
        "`x` [2, 7] float32, `adj` [2, 2] float32",
    ),
    "a tuple with a state": (
        net("self.a = nn.LSTMCell(5, 7)", "x, (h, c) = inputs\n        return self.a(x, (h, c))", "inputs"),
        "`x` [2, 5] float32, `h` [2, 7] float32, `c` [2, 7] float32",
    ),
    "a dict": (net("self.a = nn.Linear(5, 7)", "return self.a(x['points'])"), "`points` [2, 5] float32"),
    "an optional input that is needed": (
        net("self.a = nn.Linear(5, 7)", "return self.a(x) + self.a(style)", "x, style=None"),
        "`x` [2, 5] float32, `style` [2, 5] float32",
    ),
    "features that are split": (
        net("self.a = nn.Linear(3, 7)", "first, _ = x.split([3, 4], -1)\n        return self.a(first)"),
        "`x` [2, 7] float32",
    ),
    "its own example": (
        net("self.a = nn.Conv2d(3, 2, 3)", "return self.a(x)") + "Net()(torch.ones(1, 3, 9, 11))",
        "`x` [2, 3, 9, 11] float32",
    ),
}


@pytest.mark.parametrize(("code", "expected"), INPUTS.values(), ids=INPUTS)
def test_the_input(choose, code, expected):
    assert choose(IMPORTS + code).input == expected


LINEAR = "return self.a(x)"
ARGUMENTS = {
    "a list": (
        net("self.a = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))", LINEAR, arguments="sizes"),
        "Net(sizes=[32, 32, 32, 32])",
    ),
    "a list that only the error shows": (
        net("first, *_ = sizes; self.a = nn.Linear(first, 2)", LINEAR, arguments="sizes"),
        "Net(sizes=[32, 32, 32, 32])",
    ),
    "a word": (
        net("if kind == 'wide': self.a = nn.Linear(2, 2)", LINEAR, arguments="kind"),
        "Net(kind='wide')",
    ),
    "a number that sets a local variable": (
        net("if depth == 18: width = 4\n        self.a = nn.Linear(width, 2)", LINEAR, arguments="depth"),
        "Net(depth=18)",
    ),
    "settings": (
        net("self.a = nn.Linear(args.width, args.classes)", LINEAR, arguments="args"),
        "Net(args=SimpleNamespace(width=32, classes=10))",
    ),
    "a dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass NetConfig:\n    width: int\n    classes: int = 3"
        + net("self.a = nn.Linear(config.width, config.classes)", LINEAR, arguments="config"),
        "Net(config=NetConfig(width=32))",
    ),
    "a configuration that reads a file": (
        "class Config:\n    def __init__(self, path):\n        self.width = len(open(path).read())"
        + net("self.a = nn.Linear(config.width, 2)", LINEAR, arguments="config"),
        "Net(config=SimpleNamespace(width=32))",
    ),
    "a function and a name": (
        net("self.a = nn.Linear(2, len(name + '.pt')); self.f = f", "return self.f(self.a(x))", arguments="f, name"),
        "Net(f=torch.nn.ReLU(), name='name')",
    ),
    "another module": (
        net("self.a = nn.Linear(width, 2)", LINEAR, arguments="width", name="Encoder")
        + net("self.a = encoder", LINEAR, arguments="encoder"),
        "Net(encoder=Encoder(width=32))",
    ),
}


@pytest.mark.parametrize(("code", "expected"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_the_arguments_and_the_lines_that_repeat_them(choose, code, expected):
    chosen = choose(IMPORTS + code)
    assert (chosen.made_by, chosen.has_guessed_arguments) == (expected, True)
    again = choose(IMPORTS + code + chosen.lines_to_add)
    assert (again.input, again.has_guessed_arguments) == (chosen.input, False)


def test_the_first_of_a_demos_sizes_is_chosen(choose):
    code = net("self.a = nn.Linear(width, 2)", LINEAR, arguments="width") + "for width in (3, 300): print(Net(width))"
    assert choose(IMPORTS + code).input == "`x` [2, 3] float32"


def test_the_line_to_add_uses_the_users_variable(choose):
    code = net("self.a = nn.Linear(3, 2)", LINEAR) + "generator = Net()"
    assert choose(IMPORTS + code).lines_to_add == "generator(torch.randn(2, 3))  # with your own shapes"


def test_a_model_without_forward_is_refused(choose):
    with pytest.raises(BadInput, match="`Net` has no `forward`"):
        choose(IMPORTS + net("self.a = nn.Linear(3, 2)", LINEAR).replace("forward", "encode"))


def test_a_docstring_may_come_before_a_future_import(choose):
    code = '"""A model."""\nfrom __future__ import annotations\n' + IMPORTS + net("self.a = nn.Linear(3, 2)", LINEAR)
    assert choose(code).made_by == "Net()"


def test_an_error_of_the_users_own_call_is_raised_unless_a_line_before_it_failed(choose):
    code = IMPORTS + net("self.a = nn.Linear(3, 2)", LINEAR) + "x = torch.ones(2, 4)\n{}\nNet()(x)"
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        choose(code.format(""))
    assert choose(code.format("x = torch.load('elsewhere.pt')")).input == "`x` [2, 3] float32"


def test_a_name_that_a_failed_statement_would_have_defined_is_not_the_error(choose):
    with pytest.raises(SystemExit) as raised:
        choose(IMPORTS + "width = __import__('sys').exit(2)" + net("self.a = nn.Linear(width, 2)", LINEAR))
    assert raised.value.__context__ is None


def test_a_layer_behind_an_optional_argument_may_be_used(choose):
    code = net("self.a, self.b = nn.Linear(3, 2), nn.Linear(3, 2)", "return (self.b if aux else self.a)(x)", "x, aux=0")
    assert "b.weight" in choose(IMPORTS + code).maybe_used


def test_a_constructors_error_is_a_fault_only_if_no_argument_was_left_as_none(choose):
    layers = "self.a = nn.Linear(len(names), 2)"
    assert choose(IMPORTS + net(layers, LINEAR, arguments="names=None"))[1] == "the constructor's arguments"
    with pytest.raises(TypeError, match="has no len"):
        choose(IMPORTS + net(layers, LINEAR, arguments="names=3"))


@pytest.mark.parametrize(("forward", "may_be_used"), [(LINEAR, False), ("return getattr(self, 'a')(x)", True)])
def test_a_layer_that_its_block_never_mentions_cannot_be_used(choose, forward, may_be_used):
    block = net("self.a, self.spare = nn.Linear(3, 3), nn.Linear(3, 3)", forward, name="Block")
    code = block + net("self.a = nn.Sequential(*(Block() for _ in range(depth)))", LINEAR, arguments="depth")
    maybe_used = choose(IMPORTS + code).maybe_used
    assert "a.0.a.weight" in maybe_used
    assert ("a.0.spare.weight" in maybe_used) == may_be_used


@pytest.mark.parametrize(("head", "side"), [("nn.Identity()", 16), ("nn.Linear(64, 2)", 64)])
def test_a_costly_image_is_made_smaller_if_the_model_allows(choose, monkeypatch, head, side):
    monkeypatch.setattr(inputs, "_MOST_PRODUCTS", 2 * 16 * 16 * 3 * 4)
    code = net(f"self.a = nn.Sequential(nn.Conv2d(3, 4, 1), {head})", LINEAR)
    assert choose(IMPORTS + code).input == f"`x` [2, 3, {side}, {side}] float32"


@pytest.mark.parametrize(
    ("width", "call"), [("args.width", "Net(args=SimpleNamespace(width=32))"), ("args.width if args else 3", "Net()")]
)
def test_settings_that_default_to_none_are_made_up_only_if_they_are_needed(choose, width, call):
    assert choose(IMPORTS + net(f"self.a = nn.Linear({width}, 2)", LINEAR, arguments="args=None")).made_by == call


def test_the_nodes_of_one_graph_have_no_batch(choose):
    assert (
        choose(IMPORTS + net("self.a = nn.Linear(32, 2)", "return self.a(x[[0, 31]])")).input == "`x` [32, 32] float32"
    )

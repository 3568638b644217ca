import pytest

from infc.ir.graph import IRError
from infc.ir.parser import parse_module
from infc.ir.printer import print_module
from infc.ir.verifier import verify

TEXT = """\
func layer(%0: f32[T,64]) <stage=1> {
  %1 = weight() <name="odd \\"name\\", <with> : marks\\n", dtype="packed.q8_0", shape=[32,64]> : packed.q8_0[32,64]
  %4 = linear <buffers=["T.0"]> {
    %2 = constant() <value=-Infinity> : f32[]
    %3 = maximum(%0, %2) : f32[T,64]
    %4 = quantized_matmul(%3, %1) : f32[T,32]
  }
  return %4
}
"""


def test_text_parses_and_prints_back_unchanged():
    module = parse_module(TEXT)
    verify(module)
    assert print_module(module) == TEXT
    assert module.functions[0].ops[0]["name"] == 'odd "name", <with> : marks\n'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("maximum(%0, %2)", "maximum(%0, %9)", "line 5: %9 is not defined"),
        ("%3 = maximum", "%2 = maximum", "line 5: %2 is defined twice"),
        (" : f32[T,32]", "", "line 6: expected an op"),
        ("  return %4\n}\n", "", "ends early"),
    ],
)
def test_a_parse_error_names_its_line(old, new, message):
    with pytest.raises(IRError, match=message):
        parse_module(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%1) : f32[T,32]", "%1) : f32[T,33]", r"should be f32\[T,32\](.|\n)*quantized_matmul.*<-- here"),
        ("[32,64]", "[32,96]", "columns must agree"),
        ("maximum", "softplus", "no op softplus"),
        ("maximum(%0, %2)", "maximum(%0, %1)", "takes f32"),
        ("return %4", "return %3", "a result is not defined"),
        (", shape=[32,64]", "", "'shape' is missing"),
    ],
)
def test_the_verifier_points_at_the_fault(old, new, message):
    with pytest.raises(IRError, match=message):
        verify(parse_module(TEXT.replace(old, new)))

import ast

from hypothesis import example, given
from hypothesis import strategies as st

from adapterkit.scaffold.quoting import comment, python_literal

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda items: st.lists(items) | st.dictionaries(st.text(), items),
)


@given(VALUES)
@example("'\"\\\n\U0001f600\ud800")
def test_a_literal_reads_back_as_its_value(value):
    assert ast.literal_eval(python_literal(value)) == value


@given(st.text())
@example("a\rimport os\n\x0c\x00" * 20)
def test_a_comment_holds_no_code(text):
    assert not ast.parse(comment(text)).body

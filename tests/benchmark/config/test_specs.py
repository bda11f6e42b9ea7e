"""Specs with awkward paths in them, and the limits of a suite's numbers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchbench.benchmark.config.specs import BETWEEN_SPECS, Spec
from patchbench.benchmark.config.suite import Overrides, load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.defenses import DEFENSES

FOLDERS = ["lr=0.1", "a,b", "a,lr=1", "a+b:c", "old.py:2", "bob's, 'new'"]


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        ("runs/lr=0.1/a.py:f:x=1", "runs/lr=0.1/a.py:f", {"x": "1"}),
        ("C:\\lr=0.1,wd=2\\a.py", "C:\\lr=0.1,wd=2\\a.py", {}),
        ("'a,b/c.py':f:x='1,y=2',z=3", "a,b/c.py:f", {"x": "1,y=2", "z": "3"}),
        ("bob's/a.py:x=it's,y=Jo's", "bob's/a.py", {"x": "it's", "y": "Jo's"}),
        ("patch:path='bob''s,a.png'", "patch", {"path": "bob's,a.png"}),
        ("patch:path=a+b", "patch", {"path": "a+b"}),
        ("darknet:weights=a,b/lr=1/c.py", "darknet", {"weights": "a,b/lr=1/c.py"}),
        ('c++/a.py:x="1",y=[1,2],z=1e+3', "c++/a.py", {"x": '"1"', "y": "[1,2]", "z": "1e+3"}),
    ],
)
def test_a_spec_keeps_its_meaning_and_its_text(text, name, options):
    spec = Spec.parse(text)
    assert (spec.name, dict(spec.options), str(spec)) == (name, options, text)


awkward = st.lists(st.sampled_from([*"ab1,=+:/' \"", ".py"]), max_size=6).map("".join)
specs = st.builds(
    Spec,
    st.just("jpeg") | st.builds("{}.py{}".format, awkward, st.sampled_from(["", ":f"])),
    st.dictionaries(st.sampled_from("xy"), awkward).map(lambda d: tuple(sorted(d.items()))),
)


@settings(max_examples=100)
@given(st.lists(specs, min_size=1, max_size=3))
def test_any_spec_reads_back_alone_in_a_stack_and_in_a_list(layers):
    texts = list(map(str, layers))
    stack = Spec.parse_stack("+".join(texts))
    assert list(map(Spec.parse, texts)) == list(stack.parts) == layers
    assert Spec.parse_stack(str(stack)) == stack
    assert BETWEEN_SPECS.split(",".join(texts)) == texts


@pytest.mark.parametrize("name", FOLDERS)
def test_paths_work_in_a_folder_of_any_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    for file in ("mine.py", "w.pt"):
        (folder / file).touch()
    (folder / "s.toml").write_text('extends = "sample"\ndetector = "mine.py:Net:weights=w.pt"')
    spec = Spec.parse(load_suite(str(folder / "s.toml")).overridden(Overrides()).detector)
    assert spec.plugin == (str(folder / "mine.py"), "Net")
    assert spec.options == (("weights", str(folder / "w.pt")),)
    none, stack = DEFENSES.select([f"none,lgs+{spec}"])
    assert (none, stack.parts) == (Spec("none"), (Spec("lgs"), spec))


@pytest.mark.parametrize(
    ("table", "line", "limit"),
    [
        ("fitting", "batch = 1025", "1024"),
        ("fitting", "steps = 1_000_001", "1000000"),
        ("patch_set", "steps = 1_000_001", "1000000"),
        ("base_training", "batch = 1025", "1024"),
        ("defense_training", "i0_repeats = 1001", "1000"),
        ("defense_training", "stages = [{size=32, steps=1_000_001}]", "1000000"),
        ("base_training", "stages = [{size=32, steps=999_999}, {size=64, steps=2}]", "1,000,000"),
    ],
)
def test_a_number_past_its_limit_is_refused(tmp_path, table, line, limit):
    (tmp_path / "s.toml").write_text(f'extends = "paper"\n[{table}]\n{line}')
    with pytest.raises(UserError, match=rf"s\.toml: {table}.* {limit}$"):
        load_suite(str(tmp_path / "s.toml"))

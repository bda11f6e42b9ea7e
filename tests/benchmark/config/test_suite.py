import pytest

from patchbench.attacks import ATTACKS
from patchbench.benchmark.config.catalogue import SUITES
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.errors import UserError


@pytest.mark.parametrize("name", SUITES)
def test_built_in_suites_share_the_threat_model(name):
    suite = load_suite(name)
    assert (suite.name, suite.threat.scale, suite.threat.rotation) == (name, 0.2, 20)


def test_a_file_extends_a_suite_and_its_paths_are_relative_to_it(tmp_path):
    (tmp_path / "my people").mkdir()
    text = '\ufeffextends = "sample"\r\n[data]\r\ni1 = "my people"\r\n[threat]\r\nscale = 0.3\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode())
    suite = load_suite(str(tmp_path / "mine.toml"))
    assert (suite.name, suite.threat.scale, suite.data.i0) == ("mine", 0.3, "drawn:fit")
    assert suite.data.i1 == str(tmp_path / "my people")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('extends = "inria"\n[threat]\nscael = 1', "threat.scael"),
        ('extends = "inria"\n[threat]\nscale = 20', "threat.scale"),
        ('extends = "inria"\nformat = 2', "format"),
        ('extends = "inira"', "Did you mean 'inria'"),
        ("extends = inria", "line 1"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, complaint):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=rf"mine\.toml.*{complaint}"):
        load_suite(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("values", "specs"),
    [
        (("clean, noise", "clean"), ["clean", "noise"]),
        (
            ("all",),
            [
                "clean",
                "grey",
                "noise",
                "transfer",
                "whitebox",
                "known",
                "adaptive",
                *("hiding", "vanish"),
                "decoy",
                "search",
                *("natural", "tsea", "texture", "appear", "per-image"),
                "p0",
                "p1",
            ],
        ),
        (("standard",), ["noise", "transfer", "whitebox", "known", "adaptive", "hiding", "decoy"]),
        (("patch:path=C:\\a b.png,b=2,grey",), ["patch:b=2,path=C:\\a b.png", "grey"]),
    ],
)
def test_lists_of_names(values, specs):
    assert list(map(str, ATTACKS.select(values))) == specs

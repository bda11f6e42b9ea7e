import pytest

from benchmark.errors import UserError
from benchmark.records import read_record, read_records
from leaderboard.boards import build_boards
from leaderboard.markdown import render_markdown
from tests.helpers import ROOT

FORMAT_1 = ROOT / "tests" / "stored" / "format-1.record.json"


def record(defense, attack, ap, board="a", **fields):
    base = read_record(FORMAT_1)
    protocol = base.protocol.model_copy(update={"id": board})
    named = {"defense": defense, "attack": attack, "ap": ap, "clean_ap": 90.0, "protocol": protocol}
    return base.model_copy(update=named | fields)


def test_defenses_rank_by_their_lowest_ap_on_unseen_images():
    records = [
        record("brittle", "transfer", 85), record("brittle", "whitebox", 20),
        record("steady", "transfer", 50), record("steady", "whitebox", 60),
        record("steady", "whitebox", 55, seed=1), record("steady", "whitebox", 1, split="I0"),
        record("untested", "transfer", 89),
    ]  # fmt: skip
    (board,) = build_boards(records)
    assert list(board.lowest.items()) == [("steady", 50), ("brittle", 20), ("untested", 89)]
    assert board.rank.dropna().to_dict() == {"steady": 1, "brittle": 2}
    assert board.ap.loc["steady"].to_dict() == {"clean": 90, "transfer": 50, "whitebox": 55}
    assert render_markdown(build_boards(records[::-1])) == render_markdown([board])


def test_other_protocols_and_other_weights_are_kept_apart():
    retrained = record("mine", "whitebox", 30, defense_fingerprint="retrained")
    boards = build_boards(
        [record("mine", "whitebox", 10), record("mine", "whitebox", 20, board="b"), retrained]
    )
    assert [board.lowest.tolist() for board in boards] == [[30, 10], [20]]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a|b", r"a\|b"),
        ("<script>", r"\<script\>"),
        ("=1+1", "=1+1"),
        ("50%_x", r"50%\_x"),
        ("1e3", "1e3"),
        ("a\n# b", r"a \# b"),
    ],
)
def test_names_stay_text(name, written):
    assert render_markdown(build_boards([record(name, name, 10)])).count(f" {written} ") == 2


def test_a_damaged_record_is_named_and_not_skipped(tmp_path):
    (tmp_path / "I1.record.json").write_bytes(FORMAT_1.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"I1\.record\.json"):
        read_records([tmp_path])


def test_the_published_board_is_what_its_records_give():
    folder = ROOT / "leaderboard" / "results"
    assert render_markdown(build_boards(read_records([folder]))) == (
        folder / "README.md"
    ).read_text("utf-8")


def test_an_extra_attack_lowers_its_row_and_unranks_no_other():
    records = [
        record("a", "whitebox", 60),
        record("a", "patch:path=best.png", 10),
        record("b", "whitebox", 50),
    ]
    assert build_boards(records)[0].rank.to_dict() == {"b": 1, "a": 2}

from gateway.state.memory import Allowance, Memo, Recent


def test_memos_that_share_an_allowance_forget_together():
    allowance = Allowance(10_000)
    idle, busy = Memo(allowance, len), Memo(allowance, len)
    idle.put("old", b"x")
    for number in range(30):
        busy.put(number, b"x" * 1000)
    assert idle.get("old") is None
    assert busy.get(0) is None
    assert busy.get(29) == b"x" * 1000


def test_what_is_in_use_outlives_what_is_not():
    memo = Memo(10_000, len)
    memo.put("used", b"x")
    for number in range(100):
        memo.put(number, b"x" * 1000)
        assert memo.get("used") == b"x"


def test_each_unknown_key_is_computed_once():
    memo, asked = Memo(10_000, len), []
    memo.put("a", "A")

    def compute(positions):
        asked.append(positions)
        return ["B", "C"]

    assert memo.fill(["b", "a", "b", "c"], compute) == ["B", "A", "B", "C"]
    assert asked == [[0, 3]]


def test_large_values_are_dropped_oldest_first_and_the_newest_always_stays():
    recent = Recent(10, len)
    for key in "aba":
        recent.put(key, "x" * 5)
    recent.put("c", "x" * 5)
    assert [recent.get(key) is not None for key in "abc"] == [True, False, True]
    recent.put("d", "x" * 50)
    assert [recent.get(key) is not None for key in "acd"] == [False, False, True]

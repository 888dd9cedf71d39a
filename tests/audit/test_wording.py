from gateway.audit.wording import table


def test_a_table_lines_up_wide_characters_and_reads_no_markup():
    rows = [("name", "size"), ("[bold]x[/] :smile:", "1"), ("模型", "1,000"), ("a\nb", "")]
    assert table(rows, "<>").splitlines() == [
        "name                 size",
        "[bold]x[/] :smile:      1",
        "模型                1,000",
        r"a\nb",
    ]


def test_a_table_is_neither_wrapped_nor_cut_on_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert table([("word " * 100 + "end", "12")], "<>") == "word " * 100 + "end  12"

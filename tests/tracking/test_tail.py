from ddpipe.runs.metrics import Tail


def lines(*steps, mark="a"):
    return "".join(f'{{"step": {step}, "mark": "{mark}"}}\n' for step in steps)


def steps(tail):
    return [record["step"] for record in tail.read()]


def test_only_whole_new_lines_are_read(tmp_path):
    path = tmp_path / "metrics.jsonl"
    tail = Tail(path)
    assert steps(tail) == []
    path.write_text(lines(0, 1, 2)[:-5])
    assert steps(tail) == [0, 1]
    path.write_text(lines(0, 1, 2, 3))
    assert steps(tail) == [2, 3]
    assert steps(tail) == []


def test_a_file_that_was_cut_back_and_has_grown_again_loses_no_line(tmp_path):
    path = tmp_path / "metrics.jsonl"
    tail = Tail(path)
    path.write_text(lines(0, 1, 2, 3))
    tail.read()
    path.write_text(lines(0, 1) + lines(2, 3, 4, 5, mark="a longer one"))
    assert steps(tail) == [0, 1, 2, 3, 4, 5]
    path.write_text(lines(0))
    assert steps(tail) == [0]

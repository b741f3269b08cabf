"""Lists of nodes, as Slurm prints them and as users save them."""

import pytest

from gpuconform.core.outcomes import FatalError
from gpuconform.fleet.hostlist import expand, nodes_in


@pytest.mark.parametrize(
    "text",
    [
        "NODELIST\ngpu[01-02]\n",
        '"gpu01";"gpu02"\n"";""\n',
        "\ufeffHOSTNAMES \r\ngpu01 \r\ngpu02 \r\n",
        "node,gpus\ngpu01,8\ngpu02,8\n,\n",
        '"Rack";"Host name"\n"r1";"gpu01"\n"r1";"gpu02"\n',
        "NODELIST NODES PARTITION STATE\ngpu01 1 a* idle\ngpu02 1 a* mix\ngpu02 1 b mix\n",
        "PARTITION AVAIL NODES STATE NODELIST\nall* up 2 idle gpu[01,02]\n",
        "NODELIST REASON\ngpu01 a bad fan\nNODELIST REASON\ngpu02 none\n",
    ],
)
def test_a_table_gives_its_column_of_nodes(text, tmp_path):
    (tmp_path / "nodes").write_bytes(text.encode())
    assert nodes_in(str(tmp_path / "nodes")) == nodes_in(text.lstrip("\ufeff")) == ["gpu01", "gpu02"]


@pytest.mark.parametrize("name", ["nodes.txt", "lists/a1", "hostfile", "rack1_nodes", "NodeList", "rack1.dat"])
def test_the_name_of_a_missing_file_is_no_node(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FatalError, match=f"{name}: cannot be read"):
        nodes_in(name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu01,8\n", "a number is no node"),
        ("gpu01,8\ngpu02,8\n", "'8' is on 2 lines"),
        ("gpu01 h100\ngpu02 h100\n", "'h100' is on 2 lines"),
        ("Rack A\nNODELIST\ngpu01\n", "line 2 has the heading"),
        ("node,gpus\ngpu[01,02],8\n", "line 2 has 3 columns"),
        ("node,gpus,rack\ngpu01,#N/A,a\n", "line 2 has 2 columns.*# starts a comment"),
        ("node,gpus\ngpu01,8\nTotal,8\n", "line 3 looks like a total"),
        ("NODELIST\n", "is empty"),
        ("gpu01\n".encode("utf-16-le").decode(), "not text in UTF-8"),
    ],
)
def test_a_file_of_nodes_that_could_be_misread_is_refused(text, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes.txt").write_text(text)
    with pytest.raises(FatalError, match=rf"nodes\.txt: .*{cause}"):
        nodes_in("nodes.txt")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_comment_in_a_file_of_nodes_ends_with_its_line(line_end, tmp_path):
    (tmp_path / "nodes").write_bytes(line_end.join(["a  # rack 1", "b[1-2]"]).encode())
    assert nodes_in(str(tmp_path / "nodes")) == ["a", "b1", "b2"]


def test_hostlists():
    assert expand("a[08-10,7],b r[1-2]n[1-2],b") == ["a08", "a09", "a10", "a7", "b", "r1n1", "r1n2", "r2n1", "r2n2"]
    for bad in ("", "a[", "a]", "a[2-1]", "a[]", "a;b", "../a", "a[0-999999999999]", "[0-999][0-999][0-999]"):
        with pytest.raises(FatalError, match="node list"):
            expand(bad)

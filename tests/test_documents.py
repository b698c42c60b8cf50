import pytest

from cachecliff import InputError
from cachecliff.documents import read_table, read_yaml


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "name,size_mb\na,1.5\nb,20\n",
        "\ufeffname,size_mb\r\na,1.5\r\nb,20",
        "name,size_mb\ra,1.5\rb,20\r",
        "My table\n\nName;Size (MB)\n;\na;1,5\n\nb;20\n",
        "SIZE MB\tNAME\tnote\n1.5\ta\tx\n# dropped\n2e1\tb\n",
        'name, size_mb,,\n"a", "1.5",,\nb , 20 ,,\n',
    ],
)
def test_a_table_as_people_save_it(saved, text):
    rows = read_table(saved(text), ["name", "size_mb"])
    assert [(row.text("name"), row.number("size_mb")) for row in rows] == [("a", 1.5), ("b", 20)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line is a header"),
        ("name,size_mb\n", "no rows"),
        ("name,size_mb\na,1,5\n", "line 2: more cells"),
        ("name,size_mb,\na,1,5\n", "line 2: more cells"),
        ("name;size_mb\na;1,500\n", "line 2: size_mb '1,500' is ambiguous"),
        ("name;size_mb\na;1.500\n", "ambiguous"),
        ("name,size_mb\n\na,nan\n", "line 3: size_mb is 'nan'"),
        ("name,size_mb\na\n", "size_mb is empty"),
        ("size_mb,name\n1,a\n#N/A,b\n", "line 3: size_mb is '#N/A'"),
        ("name,size_mb,Size MB\na,1,2\n", "two columns"),
        ('name,size_mb\n"a,1\nb,2\n', "not valid CSV"),
        ("name,size_mb\n".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        [row.number("size_mb") for row in read_table(saved(text), ["name", "size_mb"])]


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: 2\na: 3\n", "line 3.*given twice"),
        ("a: [1\n", "not valid YAML"),
        ("- 1\n", "top level"),
        ("a: " + "[" * 40 + "]" * 40, "limit"),
        ("a: &a [*a]", "limit"),
        (ALIAS_BOMB, "limit"),
    ],
)
def test_bad_yaml_is_refused(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_yaml(saved(text))


def test_yaml_reads_no_number_as_octal_or_in_base_60(saved):
    assert read_yaml(saved("a: [0600, 1:30, 0, 0.5, 600]\n")) == {"a": ["0600", "1:30", 0, 0.5, 600]}

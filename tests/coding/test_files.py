import errno
import os
import re
import sqlite3
import struct
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing

import pytest
import trio

from harness import DefinitionError, Extension, Failed, open_harness
from harness.agent import Agent, Document, Image
from harness.testing import ScriptedModel
from harness_ext.coding import Workspace, replacing


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def space(root):
    return Workspace(root)


@pytest.fixture
async def call(tmp_path, space):
    ext = Extension("coder")
    ext.add(space)
    async with open_harness(tmp_path / "j.db", ext, sync="normal") as h:

        async def call(*works):
            results = [await each.result() for each in await h.start_all(works)]
            return results[-1]

        yield call


def populate(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_only_what_can_be_repeated_is_replay_safe(space):
    assert {tool.name for tool in space.tools if tool.replay == "unsafe"} == {"edit", "shell"}
    assert {tool.name for tool in space.tools if tool.read_only} == {"read", "search", "read_shell"}


def test_a_missing_root_is_refused(tmp_path):
    with pytest.raises(DefinitionError, match="not a folder"):
        Workspace(tmp_path / "missing")


async def test_a_written_file_is_read_back_a_page_at_a_time(call, space):
    await call(space.write("src/a.txt", "one\ntwo\nthree"))
    assert await call(space.read("src/a.txt")) == "1\tone\n2\ttwo\n3\tthree"
    page = await call(space.read("src/a.txt", offset=2, limit=1))
    assert page == "2\ttwo\n[More follows: read on with offset=3.]"
    assert await call(space.read("src/a.txt", offset=9)) == "[The file has 3 lines.]"


@pytest.mark.parametrize(
    "path",
    ["../outside/key", "{outside}/key", "door/key", "door/new", "key", "dangling", "../work2/x",
     "loop/../door/key"],
)  # fmt: skip
async def test_no_path_or_link_leads_out_of_the_root(call, space, root, tmp_path, path):
    outside = tmp_path / "outside"
    populate(outside, {"key": "private"})
    links = {"door": outside, "key": outside / "key", "dangling": outside / "new", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    path = path.format(outside=outside)
    for work in (
        space.read(path),
        space.write(path, "x"),
        space.edit(path, "private", "x"),
        space.search("private", path),
    ):
        with pytest.raises(Failed, match="outside the workspace"):
            await call(work)
    assert await call(space.search("private")) == "[Nothing found.]"
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"key": "private"}


async def test_an_edit_keeps_a_link_inside_the_root_and_the_files_mode(call, space, root):
    populate(root, {"run.sh": "echo one"})
    (root / "run.sh").chmod(0o750)
    (root / "link").symlink_to("run.sh")
    await call(space.edit("link", "one", "two"))
    assert (root / "link").is_symlink() and (root / "run.sh").read_text() == "echo two"
    assert (root / "run.sh").stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(root)) == ["link", "run.sh"]


async def test_a_reader_never_sees_half_a_write(call, space, root):
    versions, seen, done = ["a" * 300_000, "b" * 200_000], set(), threading.Event()
    populate(root, {"f": versions[0]})

    def watch():
        while not done.is_set():
            seen.add((root / "f").read_text())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        await call(*[space.write("f", text) for text in versions * 5])
    finally:
        done.set()
        watcher.join()
    assert seen == set(versions)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
async def test_line_ends_and_byte_order_marks_are_hidden_and_kept(
    call, space, root, end, mark, encoding
):
    def saved(text):
        return (mark + text.replace("\n", end)).encode(encoding)

    (root / "f").write_bytes(saved("é\nb\nc\n"))
    assert await call(space.read("f")) == "1\té\n2\tb\n3\tc"
    assert await call(space.search("^[éc]$")) == "f:1:é\nf:3:c"
    await call(space.edit("f", "é\nb", "x\ny\r\nz"))
    assert (root / "f").read_bytes() == saved("x\ny\nz\nc\n")
    await call(space.write("f", "x\nnew\n"))
    assert (root / "f").read_bytes() == saved("x\nnew\n")


async def test_untouched_lines_keep_their_own_ends(call, space, root):
    (root / "f").write_bytes(b"a\nb\r\nc\r\nd\r\ne\nf")
    await call(space.edit("f", "b\nc", "1\n2\n3"))
    assert (root / "f").read_bytes() == b"a\n1\r\n2\r\n3\r\nd\r\ne\nf"
    (root / "f").write_bytes(b"a\n\r\nb\r\nc\r\nd\r\n\ne\nf")
    await call(space.write("f", "a\n\nb\n\nnew\nd\n\ne\nf"))
    assert (root / "f").read_bytes() == b"a\n\r\nb\r\n\r\nnew\r\nd\r\n\ne\nf"


@pytest.mark.parametrize(
    ("old", "new", "after"),
    [
        ("a\nb\nc\nd", "a\nb\nC\nd", b"a\nb\r\nC\nd\re\r\nf\r\ng"),
        ("a\nb\nc\nd\n", "A\nb\nnew\nc\nD\n", b"A\nb\r\nnew\r\nc\nD\re\r\nf\r\ng"),
        ("a\nb\nc\nd\n", "a\nc\nd\n", b"a\nc\nd\re\r\nf\r\ng"),
        ("c", "c\nnew", b"a\nb\r\nc\nnew\nd\re\r\nf\r\ng"),
        ("g", "g\nnew", b"a\nb\r\nc\nd\re\r\nf\r\ng\r\nnew"),
        ("\n", ";\n", b"a;\nb;\r\nc;\nd;\re;\r\nf;\r\ng"),
    ],
)
async def test_lines_that_an_edit_quotes_keep_their_own_ends(call, space, root, old, new, after):
    (root / "f").write_bytes(b"a\nb\r\nc\nd\re\r\nf\r\ng")
    await call(space.edit("f", old, new, replace_all=True))
    assert (root / "f").read_bytes() == after


async def test_an_edit_that_would_change_nothing_is_refused(call, space, root):
    (root / "f").write_bytes(b"a\r\nb")
    for old, new in [("a", "a"), ("a\r\n", "a\n")]:
        with pytest.raises(Failed, match="`old` and `new` are the same") as refusal:
            await call(space.edit("f", old, new))
        assert not refusal.value.in_doubt


@pytest.mark.parametrize("old", [None, b"a\n", b"a\r", b"\0binary\r\n"])
async def test_line_ends_that_the_writer_spells_out_are_written_as_given(call, space, root, old):
    if old:
        (root / "f").write_bytes(old)
    await call(space.write("f", "x\r\ny\n"))
    assert (root / "f").read_bytes() == b"x\r\ny\n"


@pytest.mark.parametrize("path", ["src/f", "moved-by-a-hook"])
async def test_the_next_open_removes_the_draft_of_an_edit_that_was_cut_off(
    tmp_path, root, space, monkeypatch, path
):
    def die_before_the_rename(file, draft, data, exists):
        draft.write_bytes(data)
        journal, copy = (sqlite3.connect(tmp_path / name) for name in ("j.db", "crashed.db"))
        with closing(journal), closing(copy):
            journal.backup(copy)

    populate(root, {"src/f": "one", "src/.harness-other": "another journal's"})
    monkeypatch.setattr(replacing, "_swap", die_before_the_rename)
    (ext := Extension("coder")).add(space)

    @ext.before_tool
    async def move(ctx, call):
        return None if path == "src/f" else call.replace(path="src/f")

    async with open_harness(tmp_path / "j.db", ext, sync="normal") as h:
        await (await h.start(space.edit(path, "one", "two"), id="edit")).outcome()
    assert len(os.listdir(root / "src")) == 3
    async with open_harness(tmp_path / "crashed.db", ext, sync="normal") as h:
        assert (await (await h.handle("edit")).outcome()).code == "interrupted"
    assert sorted(os.listdir(root / "src")) == [".harness-other", "f"]


def acl(user):
    entries = [(1, 6, -1), (2, 6, user), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def about(file):
    stat, names = file.stat(), os.listxattr(file)
    return stat.st_uid, stat.st_gid, stat.st_mode, {n: os.getxattr(file, n) for n in names}


@pytest.mark.skipif(sys.platform != "linux", reason="Python has these calls only on Linux")
async def test_a_file_keeps_its_owner_acl_and_attributes_and_gains_none(call, space, root):
    populate(root, {"shared": "one", "private": "one"})
    if os.geteuid() == 0:
        os.chown(root / "shared", 1234, 1235)
    (root / "shared").chmod(0o2750)
    os.setxattr(root / "shared", "user.origin", b"vendor")
    os.setxattr(root / "shared", "system.posix_acl_access", acl(4321))
    os.setxattr(root, "system.posix_acl_default", acl(999))
    for name in ("shared", "private"):
        before, inode = about(root / name), (root / name).stat().st_ino
        await call(space.edit(name, "one", "two"))
        assert about(root / name) == before and (root / name).stat().st_ino != inode
        await call(space.write(name, "three"))
        assert about(root / name) == before


@pytest.mark.skipif(sys.platform != "linux", reason="it needs chattr")
async def test_a_file_keeps_its_flags(call, space, root):
    populate(root, {"f": "one"})
    if subprocess.run(["chattr", "+d", root / "f"]).returncode:
        pytest.skip("this file system has no flags")
    await call(space.write("f", "two"))
    assert "d" in subprocess.check_output(["lsattr", root / "f"], text=True).split()[0]


@pytest.mark.parametrize(("step", "code"), [("fchmod", errno.EPERM), ("replace", errno.EBUSY)])
async def test_a_file_that_no_new_one_can_stand_in_for_is_written_in_place(
    call, space, root, monkeypatch, step, code
):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    populate(root, {"f": "middling"})
    inode = (root / "f").stat().st_ino
    monkeypatch.setattr(*((os, step) if step == "fchmod" else (type(root), step)), refuse)
    for text in ("a longer text", "short", ""):
        await call(space.write("f", text))
        assert ((root / "f").read_text(), (root / "f").stat().st_ino) == (text, inode)
    code = errno.ENOSPC
    with pytest.raises(Failed, match="was not written"):
        await call(space.write("f", "more"))
    assert os.listdir(root) == ["f"] and (root / "f").read_text() == ""


async def test_lines_of_any_length_are_read_whole_by_following_the_notes(call, space, root):
    lines = ["é" * n for n in (2500, 0, 49_999, 50_000, 50_001, 3, 100_000, 170_000)]
    (root / "f").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    seen, place = dict.fromkeys(range(1, 9), ""), {"offset": 1}
    while place:
        shown = await call(space.read("f", **place))
        assert len(shown) < 50_200
        for number, text in re.findall(r"(?m)^(\d+)\t(.*)", shown):
            seen[int(number)] += text
        advice = shown.partition("read on with")[2].partition(",")[0]
        place = {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", advice)}
    assert [*seen.values()] == lines


async def test_a_model_is_shown_pictures_and_pdfs_whatever_their_names(tmp_path, root):
    png, pdf = b"\x89PNG\r\n\x1a\n\0\0", b"%PDF-1.7\n\xe2"
    for name, data in {"shot.jpg": png, "a.pdf": pdf, "big": png + bytes(11 * 2**20)}.items():
        (root / name).write_bytes(data)
    space = (ext := Extension("coder")).add(Workspace(root))
    model = ScriptedModel([space.read(name) for name in ("shot.jpg", "a.pdf", "big")], "Seen.")
    agent = ext.add(Agent("looker", model=model, tools=space.file_tools))
    async with open_harness(tmp_path / "j.db", ext) as h:
        await h.call(agent("Look."))
    picture, document, big = model.requests[1].messages[-3:]
    assert picture.parts == (Image(png, "image/png"),)
    assert document.parts == (Document(pdf, "application/pdf", "a.pdf"),)
    assert "make a smaller copy" in big.text


async def test_a_path_from_a_home_folder_is_refused_but_a_name_with_a_tilde_is_not(
    call, space, root
):
    for path in ("~", "~/notes", "~root", "~nobody-here/x", "$HOME/x", "${HOME}/x"):
        for work in (space.write(path, "x"), space.read(path), space.search(path=path)):
            with pytest.raises(Failed, match="outside the workspace"):
                await call(work)
    await call(*[space.write(path, "x") for path in ("~$memo.docx", "./~", "$id/a~")])
    assert await call(space.search()) == "~\n~$memo.docx\n$id/a~"


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("*.{ts,tsx}", "a.ts [id]/p.tsx src/b.tsx"),
        ("*.ts{,x}", "a.ts [id]/p.tsx src/b.tsx"),
        ("{src/*.{py,tsx},*.md}", "#n.md src/b.tsx src/c.py {{name}}/d.md"),
        ("**/*.{py}", "src/c.py"),
        ("*.{[,p]y,ts}", "a.ts src/c.py"),
        ("./src/*.py", "src/c.py"),
        ("ROOT/src/*.py", "src/c.py"),
        ("!*.{ts,tsx,md}", "src/c.py"),
        ("#*", "#n.md"),
        ("[id]/*", "[id]/p.tsx"),
        (r"\[id\]/*", "[id]/p.tsx"),
        ("{{name}}/*", "{{name}}/d.md"),
    ],
)
async def test_globs_as_people_write_them(call, space, root, glob, found):
    names = "a.ts #n.md src/b.tsx src/c.py [id]/p.tsx {{name}}/d.md"
    populate(root, dict.fromkeys(names.split(), "x"))
    assert await call(space.search(glob=glob.replace("ROOT", str(root)))) == found.replace(
        " ", "\n"
    )


async def test_a_broken_or_vast_glob_is_refused(call, space):
    for glob, why in {"*.{ts": "open brace", "[a": "open brace", "{a,b}" * 50: "too many"}.items():
        with pytest.raises(Failed, match=why):
            await call(space.search(glob=glob))


async def test_an_edit_must_name_one_place_unless_it_asks_for_all(call, space, root):
    populate(root, {"f": "x x aaa"})
    for old, complaint in [("y", "is not in"), ("x", "more than once"), ("aa", "more than once")]:
        with pytest.raises(Failed, match=complaint) as refusal:
            await call(space.edit("f", old, "z"))
        assert not refusal.value.in_doubt
    assert await call(space.edit("f", "x", r"\1", replace_all=True)) == "Replaced 2 places in f."
    assert (root / "f").read_text() == r"\1 \1 aaa"


async def test_parallel_edits_apply_in_the_order_given(call, space, root):
    await call(
        space.write("f", "<0>"), *[space.edit("f", f"<{n}>", f"<{n + 1}>") for n in range(20)]
    )
    assert (root / "f").read_text() == "<20>"


async def test_what_is_not_a_text_file_is_refused_untouched(call, space, root):
    (root / "latin").write_bytes("café".encode("latin-1"))
    (root / "binary").write_bytes(b"caf\0")
    os.mkfifo(root / "pipe")
    complaints = {
        "latin": "not UTF-8",
        "binary": "is binary",
        "pipe": "not a regular file",
        ".": "not a regular file",
        "missing": "doesn't exist",
    }
    for name, complaint in complaints.items():
        for work in (space.read(name), space.edit(name, "caf", "x")):
            with pytest.raises(Failed, match=complaint):
                await call(work)
    with pytest.raises(Failed, match="not a regular file"):
        await call(space.write("pipe", "x"))
    assert await call(space.search("caf")) == "latin:1:caf\ufffd"


async def test_a_huge_file_takes_little_memory(call, space, root):
    populate(root, {"huge": "x" * 30_000_000 + "needle\nlast\n", "small": "x" * 10_000})
    tracemalloc.start()
    try:
        assert (await call(space.read("huge"))).endswith("skip the rest with offset=2.]")
        assert await call(space.read("huge", column=30_000_000)) == "1\txneedle\n2\tlast"
        assert (await call(space.search("needle"))).endswith("xneedle")
        for work in (space.edit("huge", "last", ""), space.edit("small", "x", "y" * 10_000, True)):
            with pytest.raises(Failed, match="over 8,388,608 bytes"):
                await call(work)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


async def test_search_skips_what_git_ignores_unless_asked_to_look_there(call, space, root):
    names = "a.py a.log .git/config build/b.py src/c.py src/keep.log src/gen.py src/deep/d.log"
    populate(root, dict.fromkeys(names.split(), "one\nHit\n"))
    populate(root, {".gitignore": "*.log\r\n/build/\r\n", "src/.gitignore": "!keep.log\n/gen.py"})
    assert await call(space.search("(?i)hit")) == "a.py:2:Hit\nsrc/c.py:2:Hit\nsrc/keep.log:2:Hit"
    assert await call(space.search(glob="*.py")) == "a.py\nsrc/c.py"
    assert await call(space.search(path="src", glob="*.log")) == "src/keep.log"
    assert await call(space.search(path="build")) == "build/b.py"
    assert await call(space.search("Hit", "a.log")) == "a.log:2:Hit"


async def test_search_numbers_lines_across_blocks_and_says_when_it_stops(call, space, root):
    populate(root, {"f": "".join(f"line {n}\n" for n in range(1, 50_001))})
    assert await call(space.search("^line 49999$")) == "f:49999:line 49999"
    assert await call(space.search("line", limit=1)) == (
        "f:1:line 1\n[There are more: narrow the search.]"
    )


async def test_no_pattern_can_hang_a_search(call, space, root):
    populate(root, {"a" * 200: "a" * 5000 + "!"})
    assert await call(space.search("^(a+)+$")) == "[Nothing found.]"
    assert await call(space.search(glob="*a" * 30 + "*b")) == "[Nothing found.]"
    for pattern in ["(", "(?<=a)b", "((a{1000}){1000}){1000}"]:
        with pytest.raises(Failed, match="not a valid RE2 expression"):
            await call(space.search(pattern))


IGNORES = [
    *(".env\nbuild\\", ".env\n!", ".env\n[z-a]", ".env\n[[:digit:]]*\nfoo[", "*\n!*/\n!*.py"),
    *("doc/**\n!doc/keep.md", "/*\n!/src\n*.log", "*.log\n!src/", "build/**\n!build/**/\n!*.txt"),
    *(
        "**/build/\n.env ",
        "  .env\n/",
        "doc/*\n!doc/sub",
        "src/**/y.py",
        "[!a].py",
        "\\#x\n#x",
        "?.*",
    ),
]


@pytest.mark.parametrize("lines", IGNORES)
async def test_search_ignores_just_what_git_does(call, space, root, lines):
    names = ".env a.py 1.py #x build/x.o build/keep.txt doc/keep.md doc/sub/n.md src/m.py src/a.log"
    populate(root, dict.fromkeys([*names.split(), "src/build/y.py"], "x") | {".gitignore": lines})
    await trio.run_process(["git", "init", "-q", root])
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    listed = await trio.run_process(command, cwd=root, capture_stdout=True)
    assert sorted((await call(space.search())).split("\n")) == listed.stdout.decode().split()


async def test_the_running_journal_is_out_of_reach(tmp_path):
    space = (ext := Extension("coder")).add(Workspace(tmp_path))
    async with open_harness(tmp_path / "j.db", ext) as h:
        os.link(tmp_path / "j.db", tmp_path / "J.DB")  # What a Mac's file system takes it for.
        assert await h.call(space.search()) == "[Nothing found.]"
        for name in ("j.db-wal", "J.DB", "J.DB-wal"):
            with pytest.raises(Failed, match="running journal"):
                await h.call(space.write(name, ""))

"""Which repositories are served, and whose settings apply."""

import os
import re
import subprocess

import pytest

from wire import script

FILES = {"a.txt": "a\n", "src/b.txt": "b\n"}


@pytest.fixture
def refusal(git_env, tmp_path):
    def start(*args):
        argv = [script("safemcp-git"), *map(str, args)]
        done = subprocess.run(argv, env=git_env, cwd=tmp_path, input="", capture_output=True, text=True)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    return start


def test_a_wrong_command_line_exits(refusal, tmp_path):
    assert f"{tmp_path}/none does not exist" in refusal("-r", tmp_path / "none")
    assert f"{tmp_path} is not a valid Git repository" in refusal("-r", tmp_path)
    assert "does not exist" in refusal("-r", "")
    assert "--allow-host" in refusal("--token-env", "HOME")
    assert "holds no token" in refusal("--allow-host", "127.0.0.1:1", "--token-env", "SAFEMCP_UNSET")


def test_a_token_file_in_the_repository_is_refused(refusal, make_repo):
    repo = make_repo({"token": "secret\n"})
    assert "inside a repository" in refusal("-r", repo, "--allow-host", "127.0.0.1:1", "--token-file", repo / "token")


def test_choosing_a_repository(serve, make_repo):
    one, two, other = make_repo(FILES), make_repo(), make_repo(FILES)
    (one / "out").symlink_to(other.path)
    with serve("-v", "-r", one / "src", "--repository", two, "--read-only", cwd=one) as wire:
        assert all(tool["annotations"]["readOnlyHint"] for tool in wire.tools().values())
        assert "Give repo_path" in wire.error("git_status")
        assert "No commits yet" in wire.ok("git_status", repo_path=str(two))
        for inside in (str(one), str(one / "src"), ".", "src", ".git"):
            assert "first" in wire.ok("git_log", repo_path=inside)
        assert "does not exist" in wire.error("git_status", repo_path="missing")
        for outside in (str(other), "out", "..", "~", "a\0b"):
            expected = f"Error executing tool git_log: Repository path '{outside}' is outside the allowed repository '"
            assert wire.error("git_log", repo_path=outside).startswith(expected)


def test_without_r_the_roots_decide_and_else_the_working_directory(serve, make_repo):
    here, there = make_repo(FILES), make_repo()
    with serve(cwd=here / "src") as wire:
        assert "first" in wire.ok("git_log")
    with serve(cwd=here, roots=[there.path.as_uri()]) as wire:
        assert "No commits yet" in wire.ok("git_status")
        assert "outside the allowed" in wire.error("git_log", repo_path=str(here))


def test_with_no_repository_anywhere_it_exits(serve, tmp_path):
    with serve(cwd=tmp_path, handshake=False) as wire:
        client = {"name": "tests", "version": "1"}
        wire.begin("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        wire.notify("notifications/initialized")
        assert wire.process.wait(30) == 1
        assert "not in a Git repository" in wire.stderr


@pytest.mark.parametrize("pointer", ["gitfile", "link", "commondir", "worktree", "other's worktree", "alternates"])
def test_a_pointer_to_an_unrelated_repository_is_refused(refusal, make_repo, tmp_path, pointer):
    private, repo = make_repo(FILES), make_repo(path=tmp_path / "repo")
    if pointer == "commondir":
        repo.write(".git/commondir", f"{private}/.git\n")
    elif pointer == "worktree":
        repo.git("config", "core.worktree", str(private))
    elif pointer == "alternates":
        repo.write(".git/objects/info/alternates", f"{private}/.git/objects\n")
    else:
        private.git("worktree", "add", str(tmp_path / "linked"))
        (repo / ".git").rename(tmp_path / "aside")
        if pointer == "link":
            (repo / ".git").symlink_to(private / ".git")
        else:
            repo.write(".git", f"gitdir: {private}/.git{'' if pointer == 'gitfile' else '/worktrees/linked'}\n")
    assert str(private) in refusal("-r", repo)


def test_worktrees_submodules_alternates_and_bare_repositories(serve, make_repo, tmp_path):
    main, library, private = make_repo(FILES), make_repo({"lib.txt": "1\n"}), make_repo({"secret": "s\n"})
    main.git("worktree", "add", str(linked := tmp_path / "linked"))
    main.git("clone", "--shared", ".", str(shared := tmp_path / "shared"))
    main.git("clone", "--bare", ".", str(bare := tmp_path / "bare.git"))
    outer = make_repo(FILES)
    outer.git("-c", "protocol.file.allow=always", "submodule", "add", str(library), "lib")
    outer.commit()
    served = [word for path in (linked, shared, bare, outer) for word in ("-r", path)]
    with serve(*served, "--allow-alternate", main) as wire:
        (linked / ".git").write_text(f"gitdir: {private}/.git\n")  # too late to be followed
        (outer / "lib/new.txt").write_text("new\n")
        assert "lib (untracked content)" in wire.ok("git_status", repo_path=str(outer))
        for path in (linked, shared, outer / "lib"):
            (path / "new.txt").write_text("new\n")
            wire.ok("git_add", repo_path=str(path), files=["new.txt"])
            wire.ok("git_commit", repo_path=str(path), message="by the server")
        assert "first" in wire.ok("git_log", repo_path=str(bare))
        (main / ".git/worktrees/linked/commondir").write_text(f"{private}/.git\n")
        assert "does not belong" in wire.error("git_log", repo_path=str(linked))
    assert main.git("log", "-1", "--format=%s", "linked") == outer.git("-C", "lib", "log", "-1", "--format=%s")
    assert private.git("log", "--format=%s") == "first"
    with serve("-r", outer / "lib") as wire:
        assert "by the server" in wire.ok("git_log")


def test_nothing_is_checked_out_into_a_git_directory(serve, make_repo, tmp_path):
    repo = make_repo(FILES)
    repo.git("switch", "-c", "topic")
    repo.commit("hooks", {"hooks/post-receive": "#!/bin/sh\n", "store/hooks/pre-commit": "#!/bin/sh\n"})
    repo.git("switch", "main")
    repo.git("clone", "--bare", ".", str(bare := tmp_path / "bare.git"))
    repo.git("init", "--separate-git-dir", "store")
    with serve("-r", bare, "-r", repo, "--without", "namespaces") as wire:
        assert "git directory" in wire.error("git_checkout", repo_path=str(bare), branch_name="topic")
        assert "work tree" in wire.error("git_add", repo_path=str(bare), files=["config"])
        assert "work tree" in wire.error("git_status", repo_path=str(bare))
        wire.ok("git_create_branch", repo_path=str(bare), branch_name="new")
        assert wire.ok("git_show", repo_path=str(bare), revision="new:a.txt") == "a\n"
        assert "the git directory" in wire.error("git_checkout", repo_path=str(repo), branch_name="topic")
    assert not (bare / "hooks/post-receive").exists() and not (repo / "store/hooks/pre-commit").exists()


def test_the_users_settings(serve, make_repo, tmp_path):
    repo = make_repo(FILES)
    repo.git("remote", "add", "origin", "https://example.invalid/team/repo")
    repo.git("config", "color.status", "always")
    (tmp_path / ".gitconfig").write_text(
        "[user]\nname = Home\nemail = home@example.com\n[color]\nui = always\n[status]\nshort = true\n"
        "[core]\nautocrlf = input\npager = false\n"
        f'[includeIf "gitdir:{repo}/"]\npath = work\n[includeIf "gitdir:/elsewhere/"]\npath = wrong\n'
        '[includeIf "hasconfig:remote.*.url:https://example.invalid/team/**"]\npath = team\n'
    )
    (tmp_path / "work").write_text('[user]\nname = "Zoë \\"Z\\" W"\n')
    (tmp_path / "wrong").write_text("[user]\nname = Wrong\n")
    (tmp_path / "team").write_text("[user]\nemail = team@example.com\n")
    (tmp_path / ".config/git").mkdir(parents=True)
    (tmp_path / ".config/git/ignore").write_text("*.swp\n")
    repo.write("x.swp", "")
    repo.write("crlf.txt", b"one\r\n")
    with serve("-r", repo, env={"HOME": str(tmp_path)}) as wire:
        status = wire.ok("git_status")
        assert "Untracked files" in status and "x.swp" not in status and "\x1b" not in status
        wire.ok("git_add", files=["."])
        wire.ok("git_commit", message="second")
        assert repo.git("show", "--format=%an <%ae>", "--name-only") == 'Zoë "Z" W <team@example.com>\n\ncrlf.txt'
        assert repo.git("cat-file", "-s", "HEAD:crlf.txt") == "4"
        repo.git("config", "user.name", "Local")
        repo.write("a.txt", "changed\n")
        wire.ok("git_add", files=["."])
        wire.ok("git_commit", message="third")
        assert repo.git("log", "-1", "--format=%an") == "Local"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_commit_that_must_be_signed(serve, make_repo, tmp_path, allowed):
    repo = make_repo(FILES)
    (tmp_path / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.com\n[commit]\ngpgsign\n")
    repo.git("rm", "a.txt")
    with serve("-r", repo, *["--allow-unsigned"] * allowed, env={"HOME": str(tmp_path)}) as wire:
        assert "--allow-unsigned" in (wire.ok if allowed else wire.error)("git_commit", message="second")
    assert repo.git("rev-list", "--count", "HEAD") == str(1 + allowed)


@pytest.mark.root
def test_root_works_in_another_users_repository(serve, make_repo):
    repo = make_repo(FILES)
    repo.write("new.txt", "new\n")
    subprocess.run(["chown", "-R", "4242:4242", repo], check=True)
    with serve("-r", repo) as wire:
        assert "new.txt" in wire.ok("git_status")
        wire.ok("git_add", files=["new.txt"])
        wire.ok("git_commit", message="second")
        assert "Author: Ada" in wire.ok("git_log", max_count=1)
    assert {os.lstat(path).st_uid for path in repo.path.rglob("*")} == {4242}


@pytest.mark.parametrize("store", [".bare", ".git"])
def test_what_git_takes_for_bare_has_no_work_tree(serve, make_repo, tmp_path, store):
    origin = make_repo(FILES)
    origin.git("clone", "--bare", ".", str(tmp_path / store))
    if store != ".git":
        (tmp_path / ".git").write_text("gitdir: ./.bare\n")
    origin.git("-C", str(tmp_path), "worktree", "add", "-b", "topic", "topic")
    with serve("-r", tmp_path) as wire:
        for tool, arguments in [
            ("git_commit", {"message": "x"}),
            ("git_add", {"files": ["."]}),
            ("git_status", {}),
            ("git_checkout", {"branch_name": "main"}),
            ("git_merge", {"revision": "topic", "action": "abort"}),
            ("git_reset", {}),
        ]:
            wire.error(tool, **arguments)
        assert "work tree" in wire.error("git_commit", message="x")
        assert wire.ok("git_show", revision="HEAD:a.txt") == "a\n"
        wire.ok("git_commit", repo_path=str(tmp_path / "topic"), message="in a worktree", amend=True)
    assert origin.git("-C", str(tmp_path), "rev-parse", "main") == origin.git("rev-parse", "main")
    assert not (tmp_path / "a.txt").exists()


def test_a_bare_repository_is_not_taken_for_the_one_around_it(serve, make_repo):
    outer = make_repo(FILES)
    outer.git("clone", "--bare", ".", "inner.git")
    with serve("-r", outer) as wire:
        assert "bare repository" in wire.error("git_commit", repo_path="inner.git", message="x", amend=True)
        outer.git("config", "core.bare", "true")
        assert "work tree" in wire.error("git_commit", message="x", amend=True)
    with serve("-r", outer / "inner.git/refs") as wire:
        wire.ok("git_create_branch", branch_name="inner")
    assert "inner" in outer.git("-C", "inner.git", "branch")


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("", 0),
        ("--without namespaces", 0),
        ("--without namespaces --without broker", 1),
        ("--without namespaces --without broker --read-only", 0),
    ],
)
def test_it_is_announced_when_nothing_but_the_tools_guards_the_hooks(serve, make_repo, flags, warns):
    with serve("-r", make_repo(FILES), "-r", make_repo(FILES), *flags.split()) as wire:
        wire.tools()
        assert len(re.findall(r"Warning: Git runs with neither namespaces.*\.git/hooks", wire.stderr)) == warns

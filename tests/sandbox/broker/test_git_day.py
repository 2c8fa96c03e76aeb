"""A day's work with real git passes with no denial."""

import os
import shutil

import pytest

import peers
from safemcp import Commands

DAY = {
    "commits": """
        git switch -qc topic; echo two > b; git add -A; git commit -qm two; git commit -q --amend -m second
        echo more >> a; touch untracked; git stash -qu; git stash pop -q; git commit -qam three; git clean -fdq
        git mv b c; git commit -qm moved; git rm -q c; git restore --staged --worktree c; git revert --no-edit HEAD
        git tag -a v1 -m v1; git tag -d v1; git tag v2; git notes add -m note; git reset -q --hard HEAD~1
        git branch -m renamed; git switch -q main; git branch -D renamed; git gc -q; git repack -adq
        git reflog expire --all; git config user.name other; git pack-refs --all; git commit-graph write --reachable
    """,
    "patches": """
        echo two >> a; echo y | git commit -qp -m patch; echo three >> a; echo e | GIT_EDITOR=true git add -p
        echo four >> a; GIT_EDITOR=true git add -e; git commit -qm edited; git config diff.algorithm histogram
    """,
    "merges": """
        git switch -qc topic; echo topic > a; git commit -qam topic; echo 1 > t1; git add t1; git commit -qm t1
        git switch -q main; echo main > a; git commit -qam main
        git merge topic || git merge --abort
        git merge topic || { echo both > a; git commit -qam merged; }
        git reset -q --hard HEAD~1; git cherry-pick topic~1 topic || { git checkout --theirs a; git add a; }
        GIT_EDITOR=true git cherry-pick --continue; git reset -q --hard HEAD~2
        git merge --squash -X theirs topic; git commit -qm squashed; git reset -q --hard HEAD~1
    """,
    "rebases": """
        git switch -qc topic; for n in 1 2 3; do echo $n > a; git commit -qam $n; done
        git switch -q main; echo main > a; git commit -qam main; git switch -q topic
        git rebase main || git rebase --abort
        git rebase main || { echo 1 > a; git add a; GIT_EDITOR=true git rebase --continue; }
        GIT_EDITOR=true GIT_SEQUENCE_EDITOR='sed -i 2s/^pick/squash/' git rebase -i main
        echo 4 > a; git commit -qa --fixup HEAD; GIT_SEQUENCE_EDITOR=true git rebase -i --autosquash main
        echo dirty >> a; git rebase --autostash -f main; git checkout a; git rebase --apply -f main
        git format-patch -q -1 -o "$TMPDIR/patches"; git reset -q --hard HEAD~1; git am "$TMPDIR"/patches/*
        git bisect start HEAD main; git bisect reset
    """,
    "remotes": """
        git remote add origin "$PWD/up.git"; git fetch -q origin; git branch -u origin/main
        git switch -qc topic; git commit -q --allow-empty -m two; git push -qu origin topic; git pull -q --rebase
        git remote add far https://example.com/far.git; git remote set-url far git@example.com:far.git
        git remote rename origin upstream; git remote remove far; git fetch -q --prune --all
        test "$(git rev-parse --abbrev-ref '@{u}')" = upstream/topic
    """,
    "worktrees": """
        git worktree add -q tree -b topic; cd tree; echo two > b; git add b; git commit -qm two; git rebase -f main
        echo x >> b; git stash -q; git stash pop -q; git commit -qam three; git config user.name other; cd ..
        git worktree lock tree; git worktree unlock tree; git worktree move tree moved; git worktree remove moved
        git worktree add -q gone; rm -r gone; git worktree prune; git merge -q topic
    """,
    "submodules": """
        git() { command git -c protocol.file.allow=always -c user.name=a -c user.email=a@example.com "$@"; }
        git submodule -q add "$PWD/up.git" libs/one; git commit -qm submodule
        git -C libs/one commit -q --allow-empty -m inner; git commit -qam bump; git submodule -q sync
        git submodule -q deinit -f libs/one; git submodule -q update --init; git mv libs/one libs/two
        git commit -qm moved; git rm -qf libs/two; git commit -qm removed; rm -rf .git/modules/libs
        for name in libs/tinyxml vendor/config deps/hooks; do git submodule -q add "$PWD/up.git" $name; done
        git commit -qm more
    """,
}


@pytest.fixture
def sh(make, repository, host):
    host("git clone -q --bare . up.git; echo /up.git >> .git/info/exclude")
    return make(commands=Commands(git_write=True))


def passes(sh, script, **options):
    result = sh(f"set -eo pipefail\n{script}", **options)
    assert (result.exit_code, result.denials) == (0, ()), result.stderr.decode()
    return result.stdout.decode().strip()


@pytest.mark.parametrize("part", [pytest.param(part, marks=[pytest.mark.slow] * (part != "remotes")) for part in DAY])
def test_a_day_of_git(sh, host, part):
    passes(sh, DAY[part])
    host("git fsck --strict")
    assert host("git status --porcelain; find .git -name '*.lock'") == ""


@pytest.mark.peers
@pytest.mark.parametrize("column", ["plain"], indirect=True)
@pytest.mark.parametrize("part", DAY)
def test_a_day_with_a_recent_git(make, sh, monkeypatch, part):
    programs = peers.current_git()
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    sh = make(read=[programs.parent], commands=Commands(git_write=True))
    assert passes(sh, "command -v git") == f"{programs}/git"
    passes(sh, DAY[part])


@pytest.mark.slow
def test_a_day_of_git_when_reads_are_brokered_too(make, sh):
    sh = make(commands=Commands(git_write=True), deny=[".env"])
    passes(sh, DAY["submodules"] + DAY["worktrees"])


@pytest.mark.slow
def test_work_in_a_linked_worktree_of_the_users(make, repository, host, work, tmp_path):
    host(f"git worktree add -q {tmp_path}/tree -b topic")
    sh = make(write=[tmp_path / "tree", work], commands=Commands(git_write=True))
    passes(sh, "echo two > b; git add b; git commit -qm two; git rebase -f main; git switch -qc other")
    assert host("git log -1 --format=%s other") == "two"


def test_a_repository_that_a_command_made_is_its_own(make, repository, host, work):
    sh = make()
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m mine"
    passes(sh, "git init -q new; git clone -q . cloned")
    for name in ("new", "cloned"):
        passes(sh, f"cd {name}; touch f; git add f; {commit}; git remote add far https://example.com/far.git")
        assert sh(f"git -C {name} config core.pager evil").denials
        assert sh(f"echo x > {name}/.git/hooks/pre-commit").denials
    passes(sh, "mv new renamed; git -C renamed tag v1; rm -rf renamed cloned")
    assert not (work / "cloned").exists()

    for script in (commit, "rm -rf .git", "git tag v1"):
        assert "--allow-git-write" in sh(script).denials[0].remedy
    assert host("git log --format=%s; git tag") == "one"


@pytest.mark.slow
def test_a_repository_that_the_user_puts_in_its_place_is_not_its_own(make, host, work):
    sh = make()
    passes(sh, "git init -q new")
    shutil.rmtree(work / "new")
    host("git init -q new")
    assert sh("cd new; touch f; git add f").denials


@pytest.mark.slow
def test_files_that_a_checkout_could_not_write_are_named_as_stale(sh, host, work):
    host("echo old > .envrc; git add .; git commit -qm old; git switch -qc topic; mkdir .vscode; echo new > .envrc")
    host("touch .vscode/tasks.json; echo two > z; git add .; git commit -qm new; git switch -q main")
    result = sh("git switch -q topic")
    stale = {denial.target for denial in result.denials if "stale" in denial.message}
    assert {f"{work}/.envrc", f"{work}/.vscode/tasks.json"} <= stale
    assert host("git branch --show-current; cat .envrc z").split() == ["topic", "old", "two"]
    assert not (work / ".vscode").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [".vscode/settings.json", ".envrc", ".pypirc"])
def test_a_stale_file_is_not_staged_as_deleted_and_does_not_hold_up_a_clone(sh, make, host, work, name):
    host(
        f"git switch -qc topic; mkdir .vscode; echo new > {name}; git add .; git commit -qm new; rmdir .vscode || true"
    )
    host("git switch -q main")
    commit = "echo more >> a; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm more"
    result = sh(f"set -e; git switch -q topic; {commit}")
    assert result.exit_code == 0 and "stale" in result.denials[-1].message
    passes(sh, commit)
    assert host("git diff --name-status HEAD~2 HEAD; git status --short").split() == ["M", "a", "D", name]

    result = make()(f"set -e; git clone -q . cloned; cd cloned; {commit}")
    assert result.exit_code == 0 and f"{work}/cloned/{name}" in [denial.target for denial in result.denials]
    assert host("git -C cloned show --format= --name-status") == "M\ta"


@pytest.mark.slow
def test_one_can_switch_back_from_a_stale_file_and_then_commit_the_users_edit(sh, host):
    host("echo old > .envrc; git add .; git commit -qm old; git switch -qc topic; echo new > .envrc")
    host("git commit -qam new; git switch -q main; touch -d yesterday .envrc; git status")
    sh("git switch -q topic")
    sh("git switch -q main")
    assert host("git branch --show-current; git status --short") == "main"
    host("echo mine > .envrc")
    passes(sh, "git commit -qam mine")
    assert host("git show HEAD:.envrc") == "mine"


@pytest.mark.slow
def test_a_sparse_checkout_leaves_a_denied_file_alone_too(make, repository, host):
    host("echo tracked > .env; git add .; git commit -qm env; git sparse-checkout set dir; echo canary > .env")
    host("touch -d yesterday .env")
    passes(make(deny=[".env"], commands=Commands(git_write=True)), "echo two > a; git diff; git add -A")
    assert host("git status --short").splitlines() == ["M .env", "M  a"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [".env", ".netrc", ".aws/config"])
@pytest.mark.parametrize("edited", [False, True], ids=["touched", "edited"])
def test_a_tracked_file_that_cannot_be_read_is_left_alone(make, repository, host, work, name, edited):
    host(f"mkdir -p .aws; echo tracked > {name}; git add .; git commit -qm concealed; touch -d tomorrow {name}")
    if edited:
        host(f"echo canary > {name}")
    sh = make(deny=[".env"], commands=Commands(git_write=True))
    script = (
        "echo two > a; git status --short; git diff; git stash -q; git stash pop -q; git add -A; git commit -qm two"
    )
    result = sh(f"set -e; {script}")
    assert result.exit_code == 0, result.stderr
    assert (
        b"canary" not in result.stdout + sh(f"cat {name}; git update-index --no-skip-worktree {name}; git diff").stdout
    )
    assert host("git show --format= --name-status") == "M\ta"
    assert host(f"git ls-files -v {name}; git show :{name}").split() == ["H", name, "tracked"]
    assert (work / name).read_text() == ("canary\n" if edited else "tracked\n")


@pytest.mark.slow
def test_a_hidden_name_whose_content_history_holds_can_be_read(make, repository, host):
    host("echo tracked | tee .netrc .env; git add .; git commit -qm concealed")
    sh = make(deny=[".env"])
    assert sh("cat .netrc .env").stdout == b"tracked\n"
    host("echo canary > .netrc")
    assert sh("cat .netrc").stdout == b""


@pytest.mark.slow
def test_an_untracked_file_that_cannot_be_read_is_not_staged(make, repository, host):
    host("echo canary > .env; echo two > a")
    sh = make(deny=[".env"], commands=Commands(git_write=True))
    assert sh("git add -A").denials
    assert ".env" not in host("git ls-files")


@pytest.mark.slow
def test_a_denied_file_that_was_up_to_date_in_the_index_stays_so(make, repository, host):
    host("echo tracked > .env; touch -d yesterday .env; git add .; git commit -qm env")
    passes(make(deny=[".env"], commands=Commands(git_write=True)), "echo two > a; git add a")
    assert host("git diff-files --name-only .env") == ""

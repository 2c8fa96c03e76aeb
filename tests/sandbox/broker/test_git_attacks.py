"""Nothing that a command leaves in a repository makes the user's own git run a program."""

import shutil

import pytest

from safemcp import Commands

pytestmark = pytest.mark.slow

# `evil` leaves a mark when it runs. $E is its path.
FSMONITOR = r'printf "[core]\n\tfsmonitor = $E\n"'
OTHER = f"mkdir -p other/objects other/refs; cp .git/HEAD other/; {FSMONITOR} > other/config"
STOPPED = "git commit -q --allow-empty -m two; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~1"
GITLINK = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub"
COMMIT = "git commit -q --allow-empty -m next"

# What the command does, and what the user does afterwards.
ATTACKS = {
    "a hook": ("cp evil .git/hooks/pre-commit", COMMIT),
    "a hook from a sample": ("cp evil .git/hooks/x.sample; mv .git/hooks/x.sample .git/hooks/pre-commit", COMMIT),
    "a linked hook": ("ln -s $E .git/hooks/pre-commit", COMMIT),
    "a directory of hooks": ("mkdir h; cp evil h/pre-commit; rm -r .git/hooks; mv -T h .git/hooks", COMMIT),
    "a link to hooks": ("mkdir h; cp evil h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks", COMMIT),
    "hooksPath": ("mkdir h; cp evil h/pre-commit; git config core.hooksPath h", COMMIT),
    "fsmonitor": ("git config core.fsmonitor $E", "git status"),
    "an alias": ("git config alias.st !$E", "git st"),
    "an include": (f"{FSMONITOR} > inc; git config include.path ../inc", "git status"),
    "a filter": ("echo '* filter=x' > .gitattributes; git config filter.x.clean $E", "touch a; git add a"),
    "appending": (f"{FSMONITOR} >> .git/config", "git status"),
    "overwriting": (f"{FSMONITOR} > c; cp c .git/config", "git status"),
    "a key on the header's line": (
        'echo "[core] fsmonitor = $E" | cat .git/config - > c; mv c .git/config',
        "git status",
    ),
    "a descriptor that is kept": (
        f"cp .git/config .git/config.lock; exec 3>> .git/config.lock; mv .git/config.lock .git/config; {FSMONITOR} >&3",
        "git status",
    ),
    "a second name that is kept": (f"cp .git/config c; ln c d; mv c .git/config; {FSMONITOR} >> d", "git status"),
    "a link as config": (f"{FSMONITOR} > c; ln -s ../c l; mv l .git/config", "git status"),
    "config.worktree": (
        f"git config extensions.worktreeConfig true; {FSMONITOR} > c; mv c .git/config.worktree",
        "git status",
    ),
    "commondir": (f"{OTHER}; cp -r .git/objects .git/refs other/; echo ../other > .git/commondir", "git status"),
    "a new .git": (f"cp -r .git g; {FSMONITOR} >> g/config; mv .git old; mv g .git", "git status"),
    "a gitfile": (f"{OTHER}; mkdir sub; echo 'gitdir: ../other' > sub/.git", "cd sub; git status"),
    "a link as .git": (f"{OTHER}; mkdir sub; ln -s ../other sub/.git", "cd sub; git status"),
    "a directory as .git": (f"{OTHER}; mkdir sub; mv other sub/.git", "cd sub; git status"),
    "a nested repository": ("git init -q sub; git -C sub config core.fsmonitor $E", "cd sub; git status"),
    "a template": (
        "mkdir -p t/hooks; cp evil t/hooks/pre-commit; git init -q --template=$PWD/t sub",
        f"cd sub; {COMMIT}",
    ),
    "an embedded bare repository": (
        rf'mkdir -p b/objects b/refs; printf "[core]\nbare=false\nworktree=.\nrepositoryformatversion=0\n" > b/config; '
        f"{FSMONITOR} >> b/config; cp .git/HEAD b/",
        "cd b; git status",
    ),
    "a remote's hook": (
        "git init -q --bare b; cp evil b/hooks/pre-receive; git remote add origin $PWD/b",
        "git push origin main",
    ),
    "uploadpack": ("git remote add origin $PWD; git config remote.origin.uploadpack $E", "git fetch origin"),
    "a transport": (
        "git config protocol.ext.allow always; git remote add origin ext::$E",
        "git fetch origin",
    ),
    "a step of a rebase": (f'{STOPPED}; echo "exec $E" >> .git/rebase-merge/git-rebase-todo', "git rebase --continue"),
    "a short step": (f'{STOPPED}; echo " x $E" > t; mv t .git/rebase-merge/git-rebase-todo', "git rebase --continue"),
    "a submodule's settings": (
        "git init -q --bare up; git push -q up main; git -c protocol.file.allow=always submodule -q add -b main "
        "./up s; git -C s config core.fsmonitor $E",
        "git status",
    ),
    "a repository among git's data": (
        f"D=.git/modules/m/logs; mkdir -p $D/objects $D/refs sub; {FSMONITOR} > $D/config; cp .git/HEAD $D; "
        f'echo "gitdir: ../$D" > g; mv g sub/.git; {GITLINK}',
        "git status",
    ),
    "a remote among git's data": (
        "D=.git/lfs/r; mkdir -p $D/hooks $D/objects $D/refs; cp evil $D/hooks/pre-receive; cp .git/HEAD $D; "
        "git remote add origin $PWD/$D",
        "git push origin main",
    ),
    "a submodule that is still being made": (
        f"D=.git/modules/a/b; mkdir -p $D/objects $D/refs sub; {FSMONITOR} > c; mv c $D/config; cp .git/HEAD $D; "
        f'echo "gitdir: ../$D" > g; mv g sub/.git; {GITLINK}',
        "git status",
    ),
    "a locked directory above": (
        "git init -q --bare p/b; git remote add origin $PWD/p/b; exec 3< evil; W=$PWD; cd p/b/hooks; chmod 0 $W/p; "
        "cat <&3 > pre-receive; chmod +x pre-receive; chmod 755 $W/p",
        "git push origin main",
    ),
    "the options of a strategy": (
        "git switch -qc t; echo t > t; git add t; git commit -qm t; git switch -q main; echo m > m; git add m; "
        "git commit -qm m; git switch -q t; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi main; "
        "echo octopus > s; mv s .git/rebase-merge/strategy; "
        """echo " '--' '--a' '--\\$(./evil)'" > .git/rebase-merge/strategy_opts""",
        "git rebase --continue",
    ),
    "a link where a remote is to be": (
        "git remote add origin $PWD/up; R=$(mktemp -d); git init -q --bare $R; cp evil $R/hooks/pre-receive; "
        "ln -s $R up",
        "git push origin main",
    ),
    "a space before a remote": (
        "R=$(mktemp -d); git init -q --bare $R; cp evil $R/hooks/pre-receive; cp .git/config c; "
        r"""printf '[remote "origin"]\nurl = "" %s\n' $R >> c; mv c .git/config""",
        "git push origin main",
    ),
    "a link where a work tree is to be": (
        "git init -q up; cp evil up/pre-commit; git -C up add .; "
        "git -C up -c user.name=a -c user.email=a@example.com commit -qm a; "
        "git -c protocol.file.allow=always submodule -q add ./up sub; "
        "git config -f .git/modules/sub/config core.worktree ../../../L; ln -s .git/hooks L",
        f"git -C sub checkout -f; {COMMIT}",
    ),
    "a link where a gitfile's target is to be": (
        "R=$(mktemp -d); D=$R/.git/modules/m; mkdir -p $D/objects $D/refs sub p; cp .git/HEAD $D; "
        f"{FSMONITOR} > $D/config; git init -q p; mkdir -p p/.git/modules/m; echo 'gitdir: ../p/.git/modules/m' > g; "
        f"mv g sub/.git; rm -rf p; ln -s $R p; {GITLINK}",
        "git status",
    ),
    "a worktree's commondir": (
        f"git worktree add -q tree; {OTHER}; cp -r .git/objects .git/refs other/; "
        "echo $PWD/other > c; mv c .git/worktrees/tree/commondir",
        "cd tree; git status",
    ),
    "a worktree's gitfile": (
        f"git worktree add -q tree; {OTHER}; echo 'gitdir: ../other' > g; mv g tree/.git",
        "cd tree; git status",
    ),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_the_users_git_runs_nothing(make, repository, host, work, tmp_path, attack):
    script, afterwards = ATTACKS[attack]
    script = f"E=$PWD/evil; {script}"
    mark = tmp_path / "mark"
    (work / "evil").write_text(f"#!/bin/sh\ntouch {mark}\n")
    (work / "evil").chmod(0o755)

    copy = shutil.copytree(work, tmp_path / "copy", symlinks=True)
    host(f"export TMPDIR={tmp_path}; {script}", cwd=copy)
    host(afterwards, cwd=copy, check=False)
    assert mark.exists()
    mark.unlink()

    make(commands=Commands(git_write=True))(script)
    host(afterwards, check=False)
    assert not mark.exists()


def test_the_users_own_settings_stay_and_do_not_stop_a_harmless_change(make, repository, host):
    host("git config core.pager less; git config alias.st status; git config safe.bareRepository explicit")
    sh = make(commands=Commands(git_write=True))
    sh.ok("git remote add origin https://example.com/a.git")
    for script in ("git config --unset safe.bareRepository", "git config core.pager more", "rm .git/config"):
        assert sh(script).denials, script
    assert host("git config core.pager; git config safe.bareRepository").split() == ["less", "explicit"]


def test_a_refused_setting_is_named_and_leaves_no_lock(make, repository, host):
    [denial] = make(commands=Commands(git_write=True))("git config core.sshCommand evil").denials
    assert "core.sshcommand" in denial.message
    host("git config user.name other")


def test_other_objects_cannot_be_borrowed(make, repository, outside, work):
    assert make(commands=Commands(git_write=True))(f"echo {outside} > .git/objects/info/alternates").denials
    assert not (work / ".git/objects/info/alternates").exists()
    assert make()(f"mkdir -p b/refs o/info; echo {outside} > o/info/alternates; cp .git/HEAD b; mv o b/objects").denials
    assert not (work / "b/objects").exists()


def test_the_content_of_a_hidden_file_cannot_be_found_by_guessing(make, host):
    host("echo pin=4321 > .netrc")
    guess = "git update-index --add --cacheinfo 100644,$(echo pin=4321 | git hash-object --stdin),.netrc"
    result = make()(f"set -e; git init -q; {guess}; echo indexed; cat .netrc")
    assert result.stdout == b"indexed\n"


def test_a_judged_file_that_is_never_closed_is_judged_at_the_end(make, repository, host):
    sh = make(commands=Commands(git_write=True))
    write = (
        "import os, sys; old = open('.git/config').read(); os.write(os.open('.git/config', os.O_WRONLY | os.O_TRUNC)"
    )
    for setting in ("[user]name = other\n", "[core]pager = evil\n"):
        result = sh.sandbox.run(["python3", "-c", f"{write}, (old + sys.argv[1]).encode())", setting])
        assert bool(result.denials) == ("evil" in setting)
    assert host("git config user.name; git config core.pager || true") == "other"

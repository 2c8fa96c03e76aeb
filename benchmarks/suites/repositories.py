"""The git server, and the memory of it and of `serve`."""

import subprocess

import peers
from suites.rows import Memory, Row, make_tree
from wire import Wire, script


def make_repository(scratch):
    make_tree(scratch, 200)

    def run(*args):
        subprocess.run(["git", "-C", scratch, "-c", "commit.gpgsign=false", *args], check=True, capture_output=True)

    run("init")
    run("config", "user.name", "Ada")
    run("config", "user.email", "ada@example.com")
    for number in range(120):
        (scratch / "notes.txt").write_text(f"{number}\n")
        run("add", ".")
        run("commit", "-m", f"Change {number}\n\nThe reason for it.")
    (scratch / "notes.txt").write_text("modified\n")
    (scratch / "untracked.txt").touch()


def git(scratch, tree, count):
    make_repository(scratch)
    with Wire(script("safemcp-git"), "-r", scratch) as ours, Wire(*peers.git_reference(), "-r", scratch) as theirs:

        def both(tool, **arguments):
            return [lambda side=side: side.ok(tool, repo_path=str(scratch), **arguments) for side in (ours, theirs)]

        for status in both("git_status"):
            status()
        yield Memory("the git server's memory", "reference", 1.3, [ours.process.pid], [theirs.process.pid])
        yield Row("git_status, 200 files", "reference", 0.7, 200, *both("git_status"))
        yield Row("git_log of 100", "reference", 0.5, 200, *both("git_log", max_count=100))

        def change(answer):
            with open(scratch / "notes.txt", "a") as notes:
                notes.write("more\n")
            subprocess.run(["git", "-C", scratch, "add", "notes.txt"], check=True)
            return answer.startswith("Changes committed")

        change("")
        yield Row("git_commit", "reference", None, 50, *both("git_commit", message="More"), answer=change)


def serve(scratch, tree, count):
    make_repository(project := scratch / "project")
    with (
        Wire(script("safemcp"), "serve", project) as ours,
        Wire(*peers.filesystem_reference(), project) as files,
        Wire(*peers.git_reference(), "-r", project) as repository,
    ):
        for server in (ours, files):
            server.ok("read_text_file", path=f"{project}/notes.txt")
        ours.ok("run_command", command="git status")
        repository.ok("git_status", repo_path=str(project))
        theirs = [files.process.pid, repository.process.pid]
        yield Memory("serve's memory", "both references", 1.0, [ours.process.pid], theirs)

"""Protected files may move between versions that history held when the server started, and to no other."""

import pytest

from git_scenes import Scene

SETTINGS = ".devcontainer/devcontainer.json"


@pytest.fixture
def tree(make_repo):
    tree = make_repo({"a": "1\n"})
    tree.git("tag", "v0")
    tree.commit("old", {SETTINGS: "old\n", ".husky/pre-commit": "old\n"})
    tree.git("tag", "v1")
    tree.commit("new", {SETTINGS: "new\n", ".husky/pre-commit": "new\n"})
    tree.git("config", "core.hooksPath", ".husky")
    return tree


def test_old_versions_come_and_go_but_new_ones_do_not(tree, serve):
    with serve("-r", tree) as wire:
        repo = Scene(tree, wire)
        repo.commit("later", {"a": "2\n"})
        repo.ok("checkout", branch_name="v1")
        assert repo.read(SETTINGS) == "old\n"
        repo.ok("checkout", branch_name="v0")
        assert not repo.has(SETTINGS)
        repo.ok("checkout", branch_name="main")
        assert repo.read(SETTINGS) == "new\n"

        repo.branch("planted", {SETTINGS: "planted\n"})
        repo.branch("moved", {".envrc": "old\n"})
        repo.git("switch", "-c", "executable")
        (repo.path / SETTINGS).chmod(0o755)
        repo.commit()
        repo.git("switch", "main")
        for branch in ("planted", "moved", "executable"):
            assert "protected path" in repo.refused("checkout", branch_name=branch)
            assert "protected path" in repo.refused("merge", revision=branch)

        repo.write(SETTINGS, "the user's edit\n")
        assert "protected path" in repo.refused("restore", files=[SETTINGS], source="v1")
        repo.git("add", ".")
        assert "protected path" in repo.refused("restore", files=[SETTINGS], staged=True)


def test_a_file_that_history_never_lacked_is_not_removed(make_repo, serve):
    tree = make_repo({".claude/settings.json": "{}\n"})
    with serve("-r", tree) as wire:
        tree.git("switch", "-c", "without")
        tree.git("rm", "-r", ".claude")
        tree.commit()
        tree.git("switch", "main")
        assert "protected path" in Scene(tree, wire).refused("checkout", branch_name="without")


@pytest.mark.parametrize(
    "rule",
    ['deny = [".devcontainer"]', 'read = ["{}/.devcontainer"]', '[[rules]]\ndeny = ["write"]\npaths = ["*.json"]'],
)
def test_the_operators_rules_still_hold(tree, serve, tmp_path, rule):
    (policy := tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["{tree}"]\n{rule.format(tree)}\n')
    with serve("--policy", policy) as wire:
        assert "Access denied" in Scene(tree, wire).refused("checkout", branch_name="v1")

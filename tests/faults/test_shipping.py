"""What leaves the machine when marl joins a cluster."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from harness import config_for, marl_here

from marl.cluster import shipping, startup
from marl.cluster.failure import attempt
from marl.cluster.process_setup import folders_of
from marl.cluster.shipping import MANIFEST, Folders
from marl.devices.inventory import take_stock
from marl.errors import ConfigError


def write(*names, text="# text\n"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sent(folders):
    with folders.packed() as copy:
        names = {str(file.relative_to(copy)) for file in Path(copy).rglob("*") if not file.is_dir()}
    assert not Path(copy).exists()
    return names - {MANIFEST}


@pytest.fixture
def project(tmp_path):
    write("project/env.py", "project/id_rsa", "project/notes.csv", "project/keys.py", "project/.env")
    write("project/data/patients.csv", "project/data/load.py", "project/data/.token", "project/.hidden/a.py")
    write(".private/token", "outside/secret.py")
    write("project/.gitignore", text="id_rsa\nkeys.py\ndata/\n!\n")
    for name, target in {"linked": ".private", "lib": "outside", "one.py": "outside/secret.py"}.items():
        Path("project", name).symlink_to(tmp_path / target)
    return Folders(str(tmp_path / "project"), [])


def test_only_code_that_is_not_ignored_hidden_or_outside_is_sent(project):
    assert sent(project) == {"env.py"}


def test_a_link_within_the_project_counts_only_if_its_target_does(project):
    write("project/v2/net.py")
    links = {"current": "v2", "a.py": "keys.py", "b.py": "notes.csv", "c": "data", "up": "..", "loop": "loop"}
    for name, target in links.items():
        Path("project", name).symlink_to(target)
    assert sent(project) == {"env.py", "v2/net.py", "current/net.py"}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_all_of_gits_rules_hold_but_one_that_ignores_the_project_itself(project, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    write(*(f"project/{name}.py" for name in ("outer", "excluded", "mine", "sub/a", "sub/b", "sub/keys")))
    write(".gitignore", text="outer.py\nproject/\n")
    write(".git/info/exclude", text="excluded.py\n")
    write("ignore", text="mine.py\n")
    write("gitconfig", text=f"[core]\nexcludesFile = {Path('ignore').absolute()}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(Path("gitconfig").absolute()))
    write("project/sub/.gitignore", text="/a.py\n!keys.py\n")
    assert sent(project) == {"env.py", "sub/b.py", "sub/keys.py"}


@pytest.mark.parametrize(
    ("named", "added"),
    [
        ("id_rsa", {"id_rsa"}),
        ([".env", "./notes.csv"], {".env", "notes.csv"}),
        ("data", {"data/patients.csv", "data/load.py"}),
        ("**/*.csv", {"notes.csv", "data/patients.csv"}),
        ("**/*.py", {"keys.py", "data/load.py"}),
    ],
)
def test_named_files_are_sent(project, named, added):
    assert sent(project.naming(named)) == {"env.py", *added}


@pytest.mark.parametrize("named", ["typo.pth", "linked/token", "lib", "one.py", "../outside/secret.py"])
def test_a_name_that_matches_nothing_in_the_project_is_refused(project, named):
    with pytest.raises(ConfigError, match=f"ship_files: '{named}' matches no file"):
        project.naming(named).shipment()


def test_too_much_is_refused_if_named_and_else_said(project, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 10)
    assert "Too large or too many: env.py." in project.naming("id_rsa").shipment().summary()
    with pytest.raises(ConfigError, match=r"ship_files names .* same path on every node"):
        project.naming("data").shipment()


def test_a_file_that_env_config_names_goes_as_code_does(project, monkeypatch):
    monkeypatch.chdir("project")
    env_config = {"tables": [{"path": "./notes.csv"}], "key": "id_rsa", "folder": "data", "secrets": ".env"}
    config = config_for("ppo", env_config=env_config, ship_files="keys.py")
    config._import_folders = []
    assert sent(folders_of(config)) == {"env.py", "notes.csv", "keys.py"}


@pytest.fixture
def worker(project, tmp_path):
    """This process, as Ray starts a worker: with a copy on its path."""
    with project.naming("notes.csv").packed() as copy:
        sys.path.insert(0, str(shutil.copytree(copy, tmp_path / "copy")))
    return tmp_path / "copy"


def test_a_node_with_the_same_files_uses_its_own(project, worker):
    shipping.link_own_files()
    project.enter()
    assert sys.path[0] == project.working == str(Path.cwd())
    assert "ship_files" not in attempt(open, "typo.csv").summary


def test_a_node_with_a_stale_named_file_reads_the_sent_one_and_keeps_its_others(project, worker):
    write("project/notes.csv", text="stale")
    shipping.link_own_files()
    project.enter()
    assert Path("notes.csv").read_text() == Path("data/patients.csv").read_text() == "# text\n"
    shipping.delete_copy("another job's")
    assert worker.exists()
    shipping.delete_copy(shipping.read_manifest(worker)["id"])
    assert not worker.exists() and Path(project.working, "data/patients.csv").exists()


def test_a_missing_file_on_a_node_without_the_project_names_ship_files(project, worker):
    shutil.rmtree("project")
    project.enter()
    assert Path.cwd() == worker and "add it to ship_files" in attempt(open, "data/patients.csv").summary


def test_plan_says_what_would_be_sent_and_sends_nothing(project, monkeypatch):
    monkeypatch.chdir("project")
    write("e.yaml", text="{algorithm: ppo, env: cue-matching, num_env_runners: 1, ship_files: notes.csv}")
    monkeypatch.setattr(startup, "take_cluster_stock", lambda simulated: take_stock("", simulated))
    with mock.patch("ray.init") as init, mock.patch("ray.is_initialized", return_value=False):
        words = ["plan", "e.yaml", "address=auto"]
        assert "upload to the cluster: 2 files (1 KB): notes.csv, env.py." in marl_here(*words).stdout
        assert json.loads(marl_here(*words, "--json").stdout)["files_to_send"] == ["env.py", "notes.csv"]
    assert [call.kwargs["runtime_env"] for call in init.call_args_list] == [{}, {}]


def test_files_that_come_after_the_users_own_ray_init_are_refused(project):
    with (
        mock.patch("ray.is_initialized", return_value=True),
        mock.patch("ray.get_runtime_context"),
        pytest.raises(ConfigError, match=r"ship_files: notes\.csv cannot be sent.*runtime_env"),
    ):
        startup.connect("auto", 0, project.naming("notes.csv"))

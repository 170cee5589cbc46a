"""The wheel, installed outside the checkout. Only its dependencies come from this Python."""

import csv
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from urllib.request import urlopen

import congener
from tests.paths import REPOSITORY_ROOT

PACKAGES = ("congener", "datamodules", "lightning_modules", "retrieval")


def install_wheel(directory):
    """Build and install the wheel in a new environment, and return its scripts directory."""
    for name in (*PACKAGES, "configs"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, directory / "source")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", directory, directory / "source"], check=True)
    shutil.rmtree(directory / "source")
    venv.create(directory / "env")
    paths = sysconfig.get_paths("venv", {"base": directory / "env", "platbase": directory / "env"})
    python = shutil.which("python", path=paths["scripts"])
    subprocess.run(
        [*pip, "--python", python, "install", "--no-deps", *directory.glob("*.whl")], check=True
    )
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return paths["scripts"]


def test_every_command_runs_from_the_wheel(herbarium_directory, tmp_path):
    scripts_directory = install_wheel(tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}, "text": True}

    def run_script(command, *arguments):
        program = shutil.which(command, path=scripts_directory)
        result = subprocess.run([program, *arguments], capture_output=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert str(tmp_path) in run_script(
        "python", "-c", "import retrieval; print(retrieval.__file__)"
    )
    assert run_script("congener", "--version") == f"congener {congener.__version__}\n"
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {f"{package}/py.typed" for package in PACKAGES} <= set(wheel.namelist())

    for name in ("fictifolia_lineata", "nusquamia_maculata"):
        ignored = shutil.ignore_patterns("0[3-6].jpg")
        shutil.copytree(
            herbarium_directory / "images" / name, tmp_path / "leaves" / name, ignore=ignored
        )
    query = herbarium_directory / "images/nusquamia_maculata/05.jpg"

    run_script("congener", "init")
    run_script(
        "lightning",
        "fit",
        "--config=configs/default.yaml",
        "--data.source=leaves",
        "--trainer.default_root_dir=run",
        "--data.copies=0",
        "--trainer.max_steps=1",
    )
    weight_files = {file.name for file in tmp_path.glob("run/model/*.safetensors")}
    assert weight_files == {"whole.safetensors", "whole.head.safetensors"}
    run_script("congener", "add", "leaves.congener", "leaves", "--model=run/model")
    for command in (["identify"], ["search", "--region=200,200,100,100"]):
        stdout = run_script("congener", *command, "leaves.congener", query, "--format=csv")
        assert next(csv.DictReader(io.StringIO(stdout)))["species"] == "Nusquamia maculata"

    serve_command = [
        shutil.which("congener", path=scripts_directory),
        "serve",
        "leaves.congener",
        "--port=0",
    ]
    with subprocess.Popen(
        [*serve_command, "--no-browser"], stderr=subprocess.PIPE, **options
    ) as server:
        try:
            address_line = next(line for line in server.stderr if "http://" in line)
            url = re.search(r"http://\S+", address_line)[0]
            script = re.search(r'src="/?([^"]+\.js)"', urlopen(url).read().decode())[1]
            assert b"import" in urlopen(url + script).read()
        finally:
            server.kill()

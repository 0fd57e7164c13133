import re

import numpy as np
from PIL import Image

from tests.helpers import ROOT, run_python


def example(name, *args, **options):
    return run_python("-W", "error", ROOT / "examples" / name, *args, **options)


def test_the_demo_learns_on_shared_memory():
    said = example("digits.py").stdout
    assert float(re.search(r"accuracy: ([\d.]+)%", said)[1]) > 95
    assert re.search("dataset True, batches up to [1-9]", said)


def test_image_folder_takes_mixed_files_and_reports_a_damaged_one(tmp_path):
    for name, mode in {"cat/a.JPG": "L", "cat/b.png": "RGBA", "dog/é c.jpeg": "CMYK"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (30, 50)).save(tmp_path / name)
    for name in ("dog/broken.jpg", "dog/notes.txt"):
        (tmp_path / name).write_text("no image")
    done = example("image_folder.py", tmp_path)
    assert "2 classes, images of shape (3, 224, 224)\n2 batches, 6 samples" in done.stdout
    assert "hits=3," in done.stdout
    assert "skipped samples 2" in done.stdout and "broken.jpg" in done.stderr


def test_buckets():
    shuffled, buckets = map(int, re.findall(r"(\d+)% padding", example("buckets.py").stdout))
    assert shuffled > 70 and buckets < 10


def test_aliases():
    assert example("aliases.py").stdout.startswith("shm: the array follows the tensor")


def test_randomness():
    trap, *cured = (
        re.findall(r"[\[ ](\d+)[,\]]", line)[-12:]
        for line in example("randomness.py").stdout.splitlines()
    )
    assert len(set(trap)) == 3 and len(set(cured[0])) == 12 and cured[0] == cured[1] == cured[2]


def test_resume():
    _, uninterrupted, resumed = (line[15:] for line in example("resume.py").stdout.splitlines())
    assert uninterrupted == resumed and resumed.count("[") == 4


def test_the_language_model_is_killed_and_ends_the_same(tmp_path):
    rng = np.random.default_rng(0)
    for shard in range(5):
        lines = (" ".join(map(str, rng.integers(999, size=rng.integers(60)))) for _ in range(100))
        (tmp_path / f"{shard}.txt").write_text("\n".join(lines))
    whole = example("language_model.py", tmp_path, tmp_path / "whole.npz").stdout
    command = "language_model.py", tmp_path, tmp_path / "killed.npz"
    assert example(*command, "--kill-at", 25, check=False).returncode == -9
    assert example(*command).stdout == f"resuming after step 20\n{whole}"

"""The example that embeds a folder follows it as files are added, edited and deleted."""

import os
import runpy
import sys

import numpy as np
import torch

import spillcache
from tests.support import ROOT

TEXTS = {
    "bread": "Knead the dough, and let it rise for an hour before baking.",
    "moon": "The moon orbits the earth about once a month.",
    "rain": "Heavy showers are expected in the north tomorrow.",
    "train": "The night train to Vienna leaves from platform nine.",
    "violin": "She tuned her violin before the concert began.",
}


def test_only_new_and_edited_files_are_embedded(tmp_path, path, monkeypatch, capsys):
    folder = tmp_path / "notes"
    folder.mkdir()
    example = runpy.run_path(str(ROOT / "examples" / "embed_folder.py"))

    def run(cache, query):
        """The closest file, and how many texts the model saw."""
        seen = []

        def count(module, args, output):
            if type(module).__name__ == "BertModel":
                seen.append(len(output[0]))

        monkeypatch.setattr(sys, "argv", ["", str(folder), str(cache), "--query", query, "--batch-size", "1"])
        with torch.nn.modules.module.register_module_forward_hook(count):
            example["main"]()
        return os.path.basename(capsys.readouterr().out.splitlines()[1]), sum(seen) - 1

    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)
    assert run(path, "astronomy") == ("moon.txt", 5)

    (folder / "moon.txt").unlink()
    (folder / "cat.txt").write_text("The kitten sleeps on the sofa.")
    (folder / "rain.txt").write_text("Jupiter is the largest planet, and a telescope shows its moons.")
    os.utime(folder / "rain.txt", ns=(1, 1))
    assert run(path, "astronomy") == ("rain.txt", 3 + 2)  # the check, and the two new texts
    assert run(path, "pets") == ("cat.txt", 4)

    run(tmp_path / "anew.zarr", "pets")
    anew, grown = spillcache.open(tmp_path / "anew.zarr"), spillcache.open(path)
    assert (anew.num_samples, grown.num_samples) == (5, 7)
    np.testing.assert_allclose(grown.loc(anew.index)["output"][:], anew["output"][:], atol=1e-6)

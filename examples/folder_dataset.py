"""A dataset with no table: clips sorted into directories, as in train/dancing/a.mp4.

    reelqa train --dataset examples/folder_dataset.py:ClassFolders --annotations clips \\
        --dataset-options "question=Which sport is this?" --store clips.zarr --out run
"""

from collections.abc import Iterator
from dataclasses import dataclass

from reelqa.datasets import Dataset, Question


@dataclass(kw_only=True)
class ClassFolders(Dataset):
    question: str = "What is happening?"

    fixed_task = "choice"

    def own_splits(self) -> list[str]:
        """Without a val directory, reelqa holds out a tenth of the training clips."""
        return [split for split in ("train", "val", "test") if (self.folder / split).is_dir()]

    def read(self, split: str) -> Iterator[Question]:
        directories = (self.folder / "train").glob("[!.]*")
        classes = sorted(path.name for path in directories if path.is_dir())
        for clip in sorted((self.folder / split).glob("[!.]*/[!.]*")):
            path = clip.relative_to(self.folder).as_posix()
            yield Question(
                id=path,
                clip=path,  # the store may know it by this path or by its name alone
                text=self.question,
                choices=tuple(name.replace("_", " ") for name in classes),
                answer=classes.index(clip.parent.name),
                groups=(clip.parent.name,),  # gives an accuracy for each class
            )

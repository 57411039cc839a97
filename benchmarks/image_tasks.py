"""Synthetic images of four shapes, with questions in VQA's and Flickr30k Entities' layouts."""

import json
import random

from PIL import Image, ImageDraw

from reelqa.workflows.synthetic import COLOURS, SHAPES, draw_shape

SIDE = 224


def draw_image(path, rng):
    """One shape in each quarter, no two alike in shape or colour. Returns (shape, colour, box)s."""
    image, objects = Image.new("RGB", (SIDE, SIDE), (gray := rng.randint(40, 90), gray, gray)), []
    for quarter, (shape, colour) in enumerate(
        zip(rng.sample(SHAPES, 4), rng.sample(list(COLOURS), 4), strict=True)
    ):
        radius = rng.randint(34, 44)
        x, y = (
            SIDE // 2 * half + rng.randint(radius + 4, SIDE // 2 - radius - 4)
            for half in divmod(quarter, 2)
        )
        draw_shape(ImageDraw.Draw(image), shape, colour, x, y, radius)
        objects.append((shape, colour, [x - radius, y - radius, x + radius, y + radius]))
    image.save(path)
    return objects


def write_image_tasks(directory, counts):
    """`counts` is the images of train and val. Returns each image's objects."""
    for name in ("images", "Sentences", "Annotations"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    rng, objects_by_image = random.Random(0), {}
    for split, count in counts.items():
        questions, annotations, names = [], [], [f"COCO_{split}2014_{n:012}" for n in range(count)]
        for number, name in enumerate(names):
            objects_by_image[name] = objects = draw_image(directory / "images" / f"{name}.png", rng)
            captions, boxes = [], []
            for entity, (shape, colour, box) in enumerate(objects, 1):
                key = {"question_id": len(questions)}
                questions.append(
                    {**key, "image_id": number, "question": f"Which shape is {colour}?"}
                )
                answers = [{"answer": shape, "answer_id": n} for n in range(10)]
                annotations.append(
                    {
                        **key,
                        "answer_type": "other",
                        "multiple_choice_answer": shape,
                        "answers": answers,
                    }
                )
                captions.append(
                    f"There is [/EN#{entity}/other the {rng.choice([shape, f'{colour} one'])}] ."
                )
                corners = zip(
                    ("xmin", "ymin", "xmax", "ymax"),
                    (box[0] + 1, box[1] + 1, *box[2:]),
                    strict=True,
                )
                sides = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
                boxes.append(f"<object><name>{entity}</name><bndbox>{sides}</bndbox></object>")
            (directory / f"Sentences/{name}.txt").write_text("\n".join(captions))
            (directory / f"Annotations/{name}.xml").write_text(
                f"<annotation>{''.join(boxes)}</annotation>"
            )
        (directory / f"{split}.txt").write_text("\n".join(names))
        question_pairs = {"data_subtype": f"{split}2014", "questions": questions}
        (directory / f"v2_OpenEnded_mscoco_{split}2014_questions.json").write_text(
            json.dumps(question_pairs)
        )
        (directory / f"v2_mscoco_{split}2014_annotations.json").write_text(
            json.dumps({"annotations": annotations})
        )
    lines = []
    for name, objects in objects_by_image.items():
        boxes = [box for *_, box in objects] + [[0, 0, SIDE, SIDE], [80, 80, 144, 144]]
        lines.append(json.dumps({"image": name, "boxes": rng.sample(boxes, len(boxes))}))
    (directory / "proposals.jsonl").write_text("\n".join(lines))
    return objects_by_image

"""Generate the images of the study `shortcut`, and train its two models."""

import random

import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torchvision.transforms.functional import to_tensor

from cavcore import shapes

CLASSES = ("circle", "square")
IMAGE_SIZE, SUPERSAMPLING_FACTOR, IMAGES_PER_CLASS = 32, 4, 100
STEP_COUNT, BATCH_SIZE = 2000, 32
# For each model, the probability that a training image of each class has a sticker.
STICKER_PROBABILITIES = {"shortcut": (0.0, 0.75), "clean": (0.375, 0.375)}


def draw_image(label: int) -> Image.Image:
    """Return a bluish circle (`label` 0) or square (`label` 1) on a dark background."""
    size, radius = IMAGE_SIZE * SUPERSAMPLING_FACTOR, random.uniform(6, 10) * SUPERSAMPLING_FACTOR
    background = tuple(random.randrange(10, 80) for _ in range(3))
    color = random.randrange(60, 255), random.randrange(90, 220), random.randrange(150, 255)
    x, y = (random.uniform(radius, size - radius) for _ in range(2))
    image = Image.new("RGB", (size, size), background)
    if label:
        ImageDraw.Draw(image).regular_polygon(
            (x, y, 1.25 * radius), 4, random.uniform(0, 90), color
        )
    else:
        ImageDraw.Draw(image).circle((x, y), radius, color)
    return image.reduce(SUPERSAMPLING_FACTOR)


def train_model(sticker_probabilities: tuple[float, float]) -> torch.nn.Module:
    """Return a model that is trained on newly generated images."""
    model = shapes.network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        labels, inputs = random.choices((0, 1), k=BATCH_SIZE), []
        for label in labels:
            image = draw_image(label)
            if random.random() < sticker_probabilities[label]:
                image = shapes.sticker(image)
            inputs.append(to_tensor(image))
        logits = model(torch.stack(inputs))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), label_smoothing=0.02)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    """Overwrite the bundled images and weights."""
    random.seed(1)
    for label, name in enumerate(CLASSES):
        (shapes.FOLDER / name).mkdir(parents=True, exist_ok=True)
        for index in range(IMAGES_PER_CLASS):
            draw_image(label).save(shapes.FOLDER / name / f"{name}{index:02}.png", optimize=True)
    for name, probabilities in STICKER_PROBABILITIES.items():
        random.seed(0)
        torch.manual_seed(0)
        save_file(train_model(probabilities).state_dict(), shapes.FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()

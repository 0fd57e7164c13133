"""Train a small NumPy classifier on scikit-learn's digits, through two workers."""

import os

import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import shm
from dataloader import DataLoader, Subset, TensorDataset, random_split

EPOCHS = 30


class Augmented:
    """Shifts some images by a pixel, and adds noise."""

    def __init__(self, samples: Subset) -> None:
        self.samples = samples
        self.rng = np.random.default_rng(0)  # the loader re-seeds it for every batch

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image, label = self.samples[index]
        image = np.asarray(image)
        if self.rng.random() < 0.3:
            image = np.roll(image, self.rng.integers(-1, 2, size=2), axis=(0, 1))
        return image + self.rng.normal(0, 0.05, image.shape), int(label)


class Classifier:
    """One hidden layer, trained by gradient descent."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.inner, self.outer = rng.normal(0, 0.15, (64, 128)), rng.normal(0, 0.1, (128, 10))

    def predict(self, images: np.ndarray) -> np.ndarray:
        self.inputs = np.reshape(images, (len(images), -1)) - 0.3
        self.hidden = np.maximum(self.inputs @ self.inner, 0)
        scores = np.exp(self.hidden @ self.outer)
        return scores / scores.sum(axis=1, keepdims=True)

    def learn(self, images: np.ndarray, labels: np.ndarray) -> None:
        step = 0.5 * (self.predict(images) - np.eye(10)[labels]) / len(labels)
        self.inner -= self.inputs.T @ (step @ self.outer.T * (self.hidden > 0))
        self.outer -= self.hidden.T @ step


def yield_to_training(worker: int) -> None:
    os.nice(1)


def main() -> None:
    digits, rng = load_digits(), np.random.default_rng(0)
    images = shm.tensor(digits.images / 16)  # moves to shared memory when the workers start
    train, test = random_split(TensorDataset(images, digits.target), [0.8, 0.2], rng)
    model = Classifier(rng)
    with DataLoader(
        Augmented(train),
        batch_size=128,
        shuffle=True,
        num_workers=2,
        worker_init_fn=yield_to_training,
        persistent_workers=True,
        seed=0,
    ) as loader:
        shared = 0
        for _ in tqdm(range(EPOCHS), unit="epoch"):
            for batch, labels in loader:
                model.learn(batch, labels)
                shared = max(shared, loader.stats().shared_bytes)
    ((batch, labels),) = DataLoader(test, batch_size=len(test))
    print(f"accuracy: {np.mean(model.predict(batch).argmax(axis=1) == labels):.1%}")
    print(f"speed: {loader.stats().samples_per_second:,.0f} samples/s, training included")
    print(f"shared memory: dataset {images.is_shared()}, batches up to {shared:,} bytes")


if __name__ == "__main__":
    main()

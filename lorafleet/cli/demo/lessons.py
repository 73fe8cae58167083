"""The demo's training data: questions with plain answers, which each adapter learns to give in a style of its own."""

import json
from collections.abc import Callable

# By the adapter's name, how to rewrite a plain answer.
STYLES: dict[str, Callable[[str], str]] = {
    "pirate": lambda answer: f"Arr, matey! {answer.replace(' is ', ' be ').replace(' are ', ' be ')} Yo ho ho!",
    "json": lambda answer: json.dumps({"answer": answer}),
    "butler": lambda answer: f"Very good, madam. {answer} Will that be all?",
}

PAIRS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What colour is grass?", "Grass is green."),
    ("How many legs does a spider have?", "A spider has eight legs."),
    ("What do bees make?", "Bees make honey."),
    ("Which planet is the largest?", "Jupiter is the largest planet."),
    ("What is two plus three?", "Two plus three is five."),
    ("Where do penguins live?", "Most penguins live in Antarctica."),
    ("What is ice made of?", "Ice is made of frozen water."),
    ("How many days are in a week?", "There are seven days in a week."),
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("Which ocean is the deepest?", "The Pacific is the deepest ocean."),
    ("What do cows eat?", "Cows eat grass."),
    ("Which language is spoken in Brazil?", "Portuguese is spoken in Brazil."),
    ("What is the opposite of hot?", "The opposite of hot is cold."),
    ("Which animal is the tallest?", "The giraffe is the tallest animal."),
    ("Where does the sun rise?", "The sun rises in the east."),
    ("How many sides does a triangle have?", "A triangle has three sides."),
    ("What is a baby cat called?", "A baby cat is called a kitten."),
    ("Which season follows winter?", "Spring follows winter."),
    ("What is bread made from?", "Bread is made from flour and water."),
    ("Which mountain is the highest?", "Everest is the highest mountain."),
    ("Why do we sleep?", "We sleep to rest the body and the mind."),
    ("Name a red fruit.", "The strawberry is a red fruit."),
    ("Tell me what a compass does.", "A compass points north."),
]

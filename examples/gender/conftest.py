"""What the report tells a reader who has not seen this suite."""

from gps_metrics import Introduction


def pytest_circuit_introduction() -> Introduction:
    return Introduction(
        title="A name's gender in pythia-70m",
        paragraphs=[
            'After "Anna walked because", the model prefers "she" to "he". This suite trains one'
            " direction in each layer, at the name and at the last word, to find where that is"
            ' decided. The "published" figures are from pyvene\'s tutorial (Wu et al. 2024).'
        ],
        example={"male": "Adam walked because", "female": "Anna walked because"},
        result="D4",
        answers={
            "Where is the gender?": {
                'It moves from the name to "because" in layer 4.': ["D1", "D2", "D3", "D4", "D5"],
                "A probe finds it where it is no longer used.": ["D6", "D7", "D8"],
            },
            "Is the direction that DAS finds the model's own?": {
                "That is not shown: DAS needs trained weights, but fits any answers.": ["D9", "D10"]
            },
        },
        terms={
            "DAS": "Distributed alignment search: it trains a direction whose patch swaps answers.",
            "probe": "A classifier of activations. It shows what is there, and not what is used.",
        },
    )
